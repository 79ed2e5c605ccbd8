"""The book's models as a PyTorch user would write them, for comparison.

`twin(name, model)` starts from the model's current weights, and gives (weights by name, a
function that computes the loss on the model's feed).
"""

import torch
from torch.nn import functional as F


def _fc(w, name, x):
    return F.linear(x, w[f"{name}/weight"].T, w[f"{name}/bias"])


def _recurrent(kind, w, name):
    """PyTorch's own recurrent module, whose weights then stand in for ours."""
    features, size = len(w[f"{name}/input_weight"]), len(w[f"{name}/state_weight"])
    module = kind(features, size, dtype=w[f"{name}/bias"].dtype)
    parts = ("input_weight", "state_weight", "bias", "state_bias")
    for part, weight in zip(parts, module.parameters(), strict=True):
        if f"{name}/{part}" in w:
            weight.data.copy_(w[f"{name}/{part}"].t())
            w[f"{name}/{part}"] = weight
        else:  # we keep one bias where two would only be added
            weight.requires_grad_(False).zero_()
    return module


def _packed(x, lengths):
    return torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)


def linear_regression(w, x, y):
    return lambda: F.mse_loss(_fc(w, "line", x), y)


def digits_mlp(w, image, label):
    def loss():
        x = _fc(w, "hidden2", _fc(w, "hidden1", image.flatten(1)).relu()).relu()
        return F.cross_entropy(_fc(w, "output", x), label)

    return loss


def digits_cnn(w, image, label):
    running = torch.zeros_like(w["norm/scale"]), torch.ones_like(w["norm/scale"])

    def block(name, x):
        x = F.conv2d(x, w[f"{name}/weight"], w[f"{name}/bias"], padding="same")
        return F.max_pool2d(x.relu(), 2)

    def loss():
        x = F.batch_norm(block("conv1", image), *running, w["norm/scale"], w["norm/bias"], True)
        return F.cross_entropy(_fc(w, "output", block("conv2", x).flatten(1)), label)

    return loss


def word2vec(w, label, **words):
    def loss():
        x = torch.cat([F.embedding(ids, w["shared/table"]) for ids in words.values()], 1)
        return F.cross_entropy(_fc(w, "output", _fc(w, "hidden", x).sigmoid()), label)

    return loss


def sentiment_lstm(w, words, lengths, label):
    lstm = _recurrent(torch.nn.LSTM, w, "lstm/layer0")

    def loss():
        _, (h, _) = lstm(_packed(F.embedding(words, w["embedding/table"]), lengths))
        return F.cross_entropy(_fc(w, "output", h[-1]), label)

    return loss


def encoder_decoder(w, source, lengths, previous, target):
    encoder = _recurrent(torch.nn.GRU, w, "encoder/layer0")
    decoder = _recurrent(torch.nn.GRUCell, w, "decoder")

    def loss():
        encoded, (h,) = encoder(_packed(F.embedding(source, w["source_words/table"]), lengths))
        memory, _ = torch.nn.utils.rnn.pad_packed_sequence(encoded, batch_first=True)
        visible, states = (torch.arange(len(source)) < lengths[:, None])[:, None], []
        for word in F.embedding(previous, w["target_words/table"]):
            context = F.scaled_dot_product_attention(h[:, None], memory, memory, visible)[:, 0]
            states.append(h := decoder(torch.cat([word, context], 1), h))
        logits = _fc(w, "output", torch.stack(states))
        return F.cross_entropy(logits.flatten(0, 1), target.flatten(), ignore_index=0)

    return loss


def twin(name, model):
    weights = {v.name: torch.tensor(v.value, requires_grad=True) for v in model.program.parameters}
    feed = {key: torch.tensor(array) for key, array in model.feed.items()}
    return weights, globals()[name](weights, **feed)
