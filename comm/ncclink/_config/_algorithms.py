"""Which collectives a `CallConfig`'s `alg_selection` can serve, by the rules of NCCL 2.32.

NCCL would refuse the others itself, but a nonblocking communicator does not recover from that.
"""

_MOST = ("all_reduce", "all_gather", "reduce_scatter")
WITH_ALGORITHMS = (*_MOST, "broadcast", "reduce")
_ALGORITHMS = {
    **dict.fromkeys(("ring_ll", "ring_ll128", "ring_simple"), WITH_ALGORITHMS),
    **dict.fromkeys(("tree_ll", "tree_ll128", "tree_simple"), ("all_reduce",)),
    **dict.fromkeys(("collnet_chain_simple", "nvlstree_simple"), ("all_reduce",)),
    **dict.fromkeys(("collnet_direct_simple", "nvls_simple"), _MOST),
    "pat_simple": ("all_gather", "reduce_scatter"),
    # These two stand for families that grow with each release, so their members are left to NCCL.
    "symk_": _MOST,
    "genk_": WITH_ALGORITHMS,
}


def _matching(tag: str, is_negated: bool) -> set[str]:
    named = {name for name in _ALGORITHMS if tag and name.startswith(tag)}
    families = {name for name in _ALGORITHMS if name.endswith("_") and tag.startswith(name)}
    if not named and not families:
        raise ValueError(f"no algorithm's name starts with {tag!r}; use {', '.join(_ALGORITHMS)}")
    return _ALGORITHMS.keys() - named if is_negated else named | families


def collectives_served(selection: str) -> set[str]:
    """Raises `ValueError`, with the reason, for one that NCCL cannot read."""
    terms = [term for term in "".join(selection.lower().split()).split(",") if term]
    served: set[str] = set()
    for term in terms:
        tags = [tag for tag in term.split("+") if tag] or [""]
        names = set.intersection(*(_matching(t.removeprefix("^"), t[:1] == "^") for t in tags))
        if not names:
            raise ValueError(f"no algorithm fits all of {term!r}; use a comma for alternatives")
        served.update(*(_ALGORITHMS[name] for name in names))
    return served
