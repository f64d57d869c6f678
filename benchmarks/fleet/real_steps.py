"""Saves a pretrained model in bfloat16 before and after each of a few steps of AdamW. It needs `transformers`."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TOKENS = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lr", type=float, default=1e-6)
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    text = Path(__file__).parents[2].joinpath("docs/guide.md").read_text()
    batches = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt").input_ids.split(TOKENS, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    former: dict[str, torch.Tensor] = {}
    for step, batch in enumerate(batches[: args.steps + 1]):
        weights = {name: each.detach().bfloat16() for name, each in model.named_parameters()}
        torch.save(weights, args.folder / f"{step}.pt")
        changed = sum(int((weights[name] != each).sum()) for name, each in former.items())
        print(f"Step {step}: {changed / model.num_parameters():.1%} of the elements changed")
        former = weights
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
