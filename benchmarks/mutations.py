"""How often gradient checkers find a planted fault, and how often they cry wolf."""

import itertools

from benchmarks.harness import peer, print_table
from benchmarks.planted import chains, peers, slips, trials
from benchmarks.planted.faults import FAULTS

COUNT = 600  # of faults, and of correct programs
FIRST_SEED = 10_000  # the tests and the tuning use the seeds below this


def share(hits, total):
    return f"{hits} of {total}" if total else "-"


def typed_slips():
    def rows():
        for name, case in slips.CASES.items():
            assert slips.check(case).ok
            for slip in case.slips:
                finding = slips.check(case, slip).findings[0]
                assert finding.kind == "wrong_gradient" and finding.op.type == "custom"
                said = [text for text in finding.details if text.startswith(("It has", "It l"))]
                text = " ".join([finding.headline, *said]).removeprefix("The gradient of `custom` ")
                explained.append(bool(said) or finding.mistake not in ("unknown", "elements"))
                yield name, f"`{slip[1]}` for `{slip[0]}`", text
        yield "Explained", "", share(sum(explained), len(explained))

    explained = []
    print_table("Slips in a custom op's rule", ["Op", "Typed", "The gradient"], rows())


def main():
    typed_slips()
    seeds = itertools.count(FIRST_SEED)
    faulty = list(itertools.islice(filter(None, map(trials.faulty, seeds)), COUNT))
    correct = [trials.correct(seed) for seed in range(FIRST_SEED, FIRST_SEED + COUNT)]
    checkers = {"torch": peers.torch_passes, "jax": peers.jax_passes}
    checkers = {name: passes for name, passes in checkers.items() if peer(name)}
    failed = {
        id(trial): [not passes(trial.chain) for passes in checkers.values()]
        for trial in (*faulty, *correct)
        if trial.chain
    }

    def peers_on(group):
        found = [failed[id(trial)] for trial in group if trial.chain]
        return [share(sum(row[i] for row in found), len(found)) for i in range(len(checkers))]

    groups = {fault: [t for t in faulty if t.fault == fault] for fault in FAULTS} | {"all": faulty}
    print_table(
        "Planted faults (the peers ran the chains, and name no op)",
        ["Fault", "Right op first", "Mistake named", *(f"{name} fails" for name in checkers)],
        (
            [name, share(sum(t.blamed for t in g), len(g)), sum(t.named for t in g), *peers_on(g)]
            for name, g in groups.items()
        ),
    )
    groups = {h: [t for t in correct if t.chain and t.chain.hazard == h] for h in chains.HAZARDS}
    groups["float64 chains"] = [t for t in correct if t.chain and t.chain.data.dtype == "float64"]
    groups |= {"book and nested": [t for t in correct if not t.chain], "all": correct}
    print_table(
        "Correct programs",
        ["Programs", "False alarms", "Not verified", *(f"{name} fails" for name in checkers)],
        (
            [
                name,
                share(sum(t.alarmed for t in g), len(g)),
                sum(not t.alarmed and not t.report.ok for t in g),
                *peers_on(g),
            ]
            for name, g in groups.items()
        ),
    )
