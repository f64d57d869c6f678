"""RPC with remote references for PyTorch. Start at `farcall.rpc`."""
