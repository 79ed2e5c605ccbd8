"""Capturing and debugging a pretrained distilgpt2, in eager PyTorch steps.

It needs `pip install transformers`, and downloads the model on first use.
"""

import fluidnb as fl
from benchmarks.harness import duration, once, peer, print_table

TEXT = "The gradient of a loop is the same loop, run backwards over the saved steps. " * 9
SHAPES = [(1, 32), (4, 128)]  # (batch, tokens)
CHECKED = (1, 8)


def planted(torch):
    """GELU as a module, whose backward forgets the second term of the product rule."""

    class FastGelu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.nn.functional.gelu(x, approximate="tanh")

        @staticmethod
        def backward(ctx, dy):
            return dy * torch.special.ndtr(*ctx.saved_tensors)

    class Activation(torch.nn.Module):
        def forward(self, x):
            return FastGelu.apply(x)

    return Activation()


def timings(model, ids):
    def eager():
        model.zero_grad()
        model(ids, labels=ids).loss.backward()

    best = {}
    for _ in range(3):  # by turns, and each diagnosis is a program's first
        captured = []
        seconds = {
            "eager": once(eager),
            "capture": once(lambda to=captured: to.extend(fl.from_torch(model, ids, labels=ids))),
            "diagnose": once(lambda given=captured: fl.diagnose(*given)),
        }
        best = {name: min(time, best.get(name, time)) for name, time in seconds.items()}
    step = best.pop("eager")
    return duration(step), *(
        f"{duration(time)} ({time / step:.1f} steps)" for time in best.values()
    )


def verdict(model, ids):
    loss, feed = fl.from_torch(model, ids, labels=ids)
    reports = [fl.diagnose(loss, feed)]
    seconds = once(lambda: reports.append(fl.check_gradients(loss, feed)))
    serious = [f for report in reports for f in report.findings if f.severity != "note"]
    found = "; ".join(f"{f.kind}: `{f.op.type}` in {'.'.join(f.op.scope)}" for f in serious)
    return *(report.verdict for report in reports), found or "-", duration(seconds)


def main():
    torch, transformers = peer("torch"), peer("transformers")
    if not (torch and transformers):
        print("\nThe capture benchmark needs `pip install torch transformers`.")
        return
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).train()
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids

    def batch(rows, length):
        return torch.stack([tokens[0, row : row + length] for row in range(rows)])

    print_table(
        "distilgpt2 in training mode",
        ["Batch, tokens", "Eager step", "`from_torch`", "`diagnose`"],
        ((f"{rows}, {length}", *timings(model, batch(rows, length))) for rows, length in SHAPES),
    )

    def verdicts():
        yield "None", *verdict(model, batch(*CHECKED))
        model.transformer.h[3].mlp.act = planted(torch)
        yield "A wrong backward in block 3", *verdict(model, batch(*CHECKED))

    header = ["Planted fault", "`diagnose`", "`check_gradients`", "Found", "Time to check"]
    print_table(f"distilgpt2 on {CHECKED[1]} tokens", header, verdicts())
