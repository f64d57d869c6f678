"""The language model, and its task: to write a prompt's tokens in reverse."""

import torch
from torch import Tensor, nn

VOCABULARY = 8
LENGTH = 4  # Of a prompt, and of an answer.
WIDTH = 64


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(2 * LENGTH, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, text: Tensor) -> Tensor:
        """The log probabilities of the token after each one."""
        length = text.shape[1]
        hidden = self.tokens(text) + self.positions(torch.arange(length))
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(self.norm(hidden)).log_softmax(-1)


def answer_log_probs(policy: Policy, text: Tensor) -> Tensor:
    return policy(text[:, :-1])[:, LENGTH - 1 :].gather(-1, text[:, LENGTH:, None])[..., 0]


def reward_of(text: Tensor) -> Tensor:
    """The share of each answer's tokens that are right."""
    return (text[:, LENGTH:] == text[:, :LENGTH].flip(1)).float().mean(1)
