"""The path of a call: `caller` and `call_table` on one side, and `callee`, `invoker` and `replier` on the other."""
