"""Writes a tiny BERT into encoder/, and into contrastive.safetensors its gradients and losses on encoder/pairs.tsv.

They are those of transformers' model in f64, on the whole batch.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers import BertConfig, BertModel

FOLDER = Path(__file__).with_name("encoder")
SIZES = {"vocab_size": 128, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
MORE = {"intermediate_size": 24, "max_position_embeddings": 32, "initializer_range": 0.3, "pad_token_id": None}


def contrastive_loss(model: BertModel) -> torch.Tensor:
    pairs = [line.split("\t") for line in (FOLDER / "pairs.tsv").read_text().splitlines()]
    rows = [torch.tensor(list(pair[side].encode())) for side in (0, 1) for pair in pairs]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    hidden = model(input_ids=ids, attention_mask=ids > 0).last_hidden_state
    queries, answers = F.normalize((hidden * (ids > 0).unsqueeze(2)).sum(1)).chunk(2)
    return F.cross_entropy(20 * queries @ answers.T, torch.arange(len(pairs)))


if __name__ == "__main__":
    torch.manual_seed(0)
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    encoder = BertModel(BertConfig.from_dict(SIZES | MORE | no_dropout))
    encoder.save_pretrained(FOLDER)
    loss = contrastive_loss(encoder.to(torch.float64))
    loss.backward()
    answers = {name: weight.grad for name, weight in encoder.named_parameters() if weight.grad is not None}
    stored = {name: tensor.float().contiguous() for name, tensor in (answers | {"loss": loss.detach()}).items()}
    save_file(stored, FOLDER.with_name("contrastive.safetensors"))
