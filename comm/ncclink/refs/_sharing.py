"""`share` and `release`."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._base._arguments import integer, show
from .._base._waiting import Timeout
from .._communicator import Communicator, kept_by, open_handle
from .._transfer._agreement import Agreement, Budget
from .._transfer._spec import describe, read_spec
from ._ref import Ref, announce
from ._register import Entry, Register, register_of

_LEAST_BYTES_OF_A_REF = 60
Name = str | int
Refs = Ref | Sequence[Ref] | Mapping[Any, Ref]


def by_name(refs: object) -> tuple[str, dict[Name, Ref]]:
    """The form of `refs`, and each under its key or its position."""
    if isinstance(refs, Ref):
        return "one", {0: refs}
    if isinstance(refs, Mapping):
        form, named = "dict", dict(refs)
    elif isinstance(refs, list | tuple):
        form, named = "list", dict(enumerate(refs))
    else:
        raise TypeError(f"refs must be a Ref, or a list or dict of them, not {show(refs)}")
    # Every fetch comes here, and the loop is slow for thousands.
    if {*map(type, named)} <= {str, int} and {*map(type, named.values())} <= {Ref}:
        return form, named
    for name, ref in named.items():
        if type(name) is not str and type(name) is not int:
            raise TypeError(f"a key of refs must be a str or an int, not {show(name)}")
        if not isinstance(ref, Ref):
            raise TypeError(f"refs[{name!r}] must be a Ref, not {show(ref)}; wrap it in refs.Ref")
    return form, named


def in_form(form: str, named: dict[Name, Any]) -> Any:
    return named if form == "dict" else list(named.values()) if form == "list" else named[0]


def _offer(refs: object, shared: Register, rank: int) -> dict[str, Any]:
    form, named = by_name(refs)
    budget, values = Budget(), {}
    budget.spend(_LEAST_BYTES_OF_A_REF * len({*named.values()}))
    budget.spend(sum(len(str(name)) for name in named))
    for name, ref in named.items():
        identity = announce(ref)
        if ref.is_owner():
            bare_names = ref._source.bare_names if ref._source else {}
            values[identity] = rank, describe(ref.local_value()), bare_names
        elif identity in shared.entries:
            values[identity] = shared.entries[identity][:3]
        else:
            raise ValueError(
                f"refs[{name!r}] belongs to another process, and is not shared on this "
                "communicator; let its owner share it"
            )
    return {"form": form, "names": [(n, ref._id) for n, ref in named.items()], "values": values}


def _read_offer(sent: Any, size: int) -> tuple[str, dict[Name, str], dict[str, Entry]]:
    form, names = sent["form"], dict(sent["names"])
    entries = {
        identity: Entry(
            integer("share", "owner", owner, 0, size - 1),
            read_spec(spec),
            {name: str(each) for name, each in dict(bare).items()},
        )
        for identity, (owner, spec, bare) in dict(sent["values"]).items()
    }
    keys_fit = all(type(name) in (str, int) for name in names)
    form_fits = form in ("dict", "list") or (form == "one" and list(names) == [0])
    if not (keys_fit and form_fits and set(names.values()) == set(entries)):
        raise ValueError("its names do not match its values")
    return form, names, entries


def share(comm: Communicator, refs: Refs | None, root: int = 0, *, timeout: Timeout = None) -> Any:
    """Gives every rank the root's references, in the same form. Every rank calls it.

    The root need not own them. An owner learns that the others have dropped theirs at the next
    `share` or `fetch` on `comm`. Closing `comm` releases them at once.
    """
    agreement, offer = Agreement(open_handle(comm, "share"), comm, "share", timeout), None
    shared = register_of(agreement)
    with agreement.turn(), agreement.whole_call():
        with agreement.problems.collected("share"):
            cure = f"the communicator has {comm.size} ranks, so pass 0 to {comm.size - 1}"
            root = integer("share", "root", root, 0, comm.size - 1, cure)
            if root == comm.rank:
                offer = _offer(refs, shared, comm.rank)
        heard = agreement.round(root, offer, flag=shared.has_news(), is_last=True)
        if not heard.agreed:
            raise agreement.refusal([f"the ranks pass different roots; this one passes {root}"])
        form, names, entries = agreement.read(
            root, lambda sent: _read_offer(sent, comm.size), heard.messages.get(root)
        )
        if heard.any_flag:
            shared.exchange_news(agreement, is_last=True)
        arrived = {
            identity: shared.add(identity, entry, comm.rank, comm.size)
            for identity, entry in entries.items()
        }
    return in_form(form, {name: arrived[identity] for name, identity in names.items()})


def release(comm: Communicator, refs: Refs | None = None) -> None:
    """Ends this rank's use of shared references; by default of all. It does not communicate.

    Dropping a reference does the same, except on its owner, who keeps the value for the others.
    """
    try:
        named = None if refs is None else by_name(refs)[1]
    except TypeError as error:
        raise TypeError(f"release: {error}") from None
    kept = kept_by(comm, "release")
    if kept is None or (shared := kept.refs) is None:
        return
    kept.plans.pop("fetch", None)
    shared.release([*shared.entries] if named is None else [ref._id for ref in named.values()])
