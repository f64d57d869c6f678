"""scikit-learn's handwritten digits, which ship with it: 8 x 8 pixels each."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor


def load_data(held_out: bool, device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))  # One split for all ranks.
    rows = order[: len(order) // 5] if held_out else order[len(order) // 5 :]
    return torch.tensor(images / 16).float()[rows].to(device), torch.tensor(labels)[rows].to(device)
