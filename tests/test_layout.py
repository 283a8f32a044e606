"""The source's structure: what depends on what, who may touch what, and where shared memory is written.

Each rule is a function from the sources to its breaches, so that a planted breach can prove it.
"""

import ast
import graphlib
import importlib
import re

import pytest

from tests.support import ROOT

SOURCES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in (ROOT / "ipcmem").rglob("*")
    if path.suffix in (".py", ".pyx", ".pxd", ".pxi")
}

# From the bottom up. A folder uses only those in the layers before its own.
LAYERS = {
    "ipcmem": (
        "errors protocol system settings daemon,ledger backing interop client,server cli,executors,torch joblib,ray"
    ),
    "ipcmem.client": "transport gpu references fences session memory objects channels,datasets calls store client",
    "ipcmem.server": (
        "__init__,config,ledger,pacing allocator state names clients sweep memory status responder "
        "restart,transport run"
    ),
}
# Other libraries' private names that ipcmem's classes also have.
FOREIGN = {"_buffers", "_get_iterator", "_reader", "_state", "_version"}


def module_of(file):
    return file.rpartition(".")[0].replace("/", ".")


def is_native(file):
    return not file.endswith(".py")


def code_of(text):
    return re.sub(r'(?s)""".*?"""|#[^\n]*', "", text)


def imports(file, text):
    """Each as `c?import`, and the whole name. Those only for annotations never run."""
    text = re.sub(r"(?m)^if TYPE_CHECKING:\n(    .*\n)+", "", code_of(text))
    for module, how, names in re.findall(r"(?m)^\s*from (\S+) (c?import) (\([^)]*\)|.*)", text):
        yield from ((how, f"{module}.{name.split()[0]}") for name in names.strip("()").split(",") if name.strip())
    yield from re.findall(r"(?m)^\s*(c?import) (\S+)", text)


def needs(sources):
    """By module, which for a native one is both its files."""
    found = {module_of(file): set() for file in sources}
    for file, text in sources.items():
        for _, name in imports(file, text):
            known = [each for each in (name, f"{name}.__init__", name.rpartition(".")[0]) if each in found]
            found[module_of(file)] |= set(known[:1] or {f"{name.rpartition('.')[0]}.__init__"} & found.keys())
    return {module: others - {"ipcmem.__init__"} for module, others in found.items()}


def layer_of(package, module):
    own = module.removeprefix(f"{package}.").partition(".")[0]
    layers = [*LAYERS[package].split(), "__init__,__main__"]
    return own, next(level for level, names in enumerate(layers) if own in names.split(","))


def upward_imports(sources):
    for module, others in needs(sources).items():
        for other, package in ((other, package) for other in others for package in LAYERS):
            if module.startswith(f"{package}.") and other.startswith(f"{package}."):
                (own, level), (theirs, their_level) = layer_of(package, module), layer_of(package, other)
                if own != theirs and their_level >= level:
                    yield f"{module} uses {other}"


def circles(sources):
    try:
        graphlib.TopologicalSorter(needs(sources)).prepare()
    except graphlib.CycleError as error:
        yield error.args[1]


def hidden_uses(sources):
    """A native module names each thing that it takes from another, and can take only what that one's .pxd has."""
    native = {module_of(file) for file in sources if file.endswith(".pyx")} - {"ipcmem.interop.capsule"}
    for file in filter(is_native, sources):
        if file.endswith(".pxi") or re.search(r"(?m)^ *include |import \*|^ +(from \S+ )?import ", sources[file]):
            yield f"{file} includes, imports everything, or imports late"
        for how, name in imports(file, sources[file]):
            if how == "import" and {name, name.rpartition(".")[0]} & native:
                yield f"{file} goes around the .pxd of {name}"


def hooks(sources):
    """The ways from a module to one above it: a method left to subclasses, a callable that is kept, and listeners."""
    for file, text in sources.items():
        code, module = code_of(text), module_of(file).rpartition(".")[2]
        if is_native(file):
            yield from re.findall(r"(\w+)\(self.*:\s+raise NotImplementedError", code)
            for name, parameters, body in re.findall(r"(?m)^c?p?def .*?(\w+)\((.*)\).*:\n((?:(?:    .*)?\n)+)", code):
                untyped = re.findall(r"(?:^\*?|, \*?|type |object )(\w+)(?=,|=|$)", parameters)
                kept = re.findall(r"\w+", " ".join(re.findall(r"global (.*)", body)))
                if kept and any(re.search(rf"\b{a}\b.* = (.*, )?{b}\b", body) for a in kept for b in untyped):
                    yield name
            declared = code + sources.get(file[:-3] + "pxd", "")
            yield from (name for name in re.findall(r"self\.(_\w+)\(", code) if f" {name}(self" not in declared)
        if file.startswith("ipcmem/client/references/"):  # which only keeps these for the layers above
            yield from re.findall(r"session\.(link|fences|segments)\b", code)
        yield from (f"{module}.listeners" for _ in re.findall(r"(?m)^listeners\b", code))


def undocumented_hooks(sources):
    section = (ROOT / "docs/architecture.md").read_text().partition("\n### Hooks\n")[2].partition("\n#")[0]
    cells = " ".join(line.split(" | ")[0] for line in section.splitlines() if line.startswith("| `"))
    documented = {re.sub(r"^[A-Z]\w+\.", "", name) for name in re.findall(r"`([\w.]+)`", cells)}
    yield from set(hooks(sources)) - {"note_capture"} ^ documented  # which only keeps a stream alive


def private_members(text):
    return set(re.findall(r"(?m)(?:self\.|^    (?:async )?c?p?def (?:\w+ )*|^    )(_[a-z]\w*)", code_of(text)))


def reaches(sources):
    """A private member is for its own class, and for the functions of that class's file."""
    private = set().union(*map(private_members, sources.values())) - FOREIGN
    for file, text in sources.items():
        # Each top-level statement, a class included, with all that is indented under it.
        for block in re.split(r"\n(?=[^\s)])", re.sub(r"(?m)^ *from .*", "", code_of(text))):
            is_class = re.match(r"(cdef )?class ", block)
            own = private_members(block if is_class else text + sources.get(file[:-3] + "pxd", ""))
            for name in re.findall(r"(?<!\bself)(?<!\bcls)(?<!super\(\))\.(_[a-z]\w*)", block):
                if name in private - own:
                    yield f"{file} reaches for {name}"


def stray_writes(sources):
    """Shared words are written only by the ledger's steps, each of which has its rule above it."""
    writes = "|".join(re.findall(r"(?m)^    \w+ (\w+)", sources["ipcmem/ledger/atomics.pxd"]))
    for file in filter(is_native, sources):
        text = sources[file]
        if file.startswith("ipcmem/ledger/"):
            for step in re.findall(r"(?m)^(?:[^#\n].*)?\n(cdef inline .*\n(?:[ )].*\n)+)", text):
                if re.search(rf"\b({writes})\(", step):
                    yield f"{file} has no rule above {step.partition('(')[0]}"
        elif re.search(rf"(?<![.\w])(?<!def )({writes})\(|\batomics\b", code_of(text)):
            yield f"{file} writes a shared word"
        elif re.search(r"__(sync|atomic)_|stdatomic", text) and file != "ipcmem/system/clib.pxd":
            yield f"{file} has atomics of its own"
        elif re.search(r"private_(add|cas)\(&[\w.]*\b(t|queue|counter)\.", text):
            yield f"{file} takes a shared word for a private one"


PLANTED = [
    (upward_imports, "client/references/fencer.pyx", "from ipcmem.client.memory.base_pool cimport BasePool"),
    (upward_imports, "server/run.py", "from ipcmem.client import connect"),
    (circles, "client/references/records.pxd", "from ipcmem.client.references.fencer cimport Fencer"),
    (hidden_uses, "client/channels/inbox.pyx", 'include "more.pxi"'),
    (hidden_uses, "client/channels/inbox.pyx", "from ipcmem.client.objects.parcel import parcel_of"),
    (undocumented_hooks, "client/memory/copier.pyx", "def install(*halves):\n    global a, b\n    a, b = halves"),
    (undocumented_hooks, "client/memory/copier.pyx", "cdef class A:\n    cdef f(self):\n        self._ask_python()"),
    (reaches, "client/store.py", "class Nosy:\n    def f(self, queue):\n        return queue._settings"),
    (stray_writes, "client/channels/inbox.pyx", "cdef f(QueueHeader* queue):\n    fetch_add(&queue.gets, 1)"),
    (stray_writes, "ledger/steps.pxd", "cdef inline void f(uint64_t* word):\n    store(word, 1)"),
]


@pytest.mark.parametrize("rule", dict.fromkeys(rule for rule, _, _ in PLANTED))
def test_the_source_has_no(rule):
    breaches = list(rule(SOURCES))
    assert not breaches


@pytest.mark.parametrize(("rule", "file", "breach"), PLANTED)
def test_a_planted_breach_is_found(rule, file, breach):
    assert list(rule(SOURCES | {f"ipcmem/{file}": f"{SOURCES[f'ipcmem/{file}']}\n\n{breach}\n"}))


def test_each_stub_declares_only_what_its_module_has():
    for stub in (ROOT / "ipcmem").rglob("*.pyi"):
        module = importlib.import_module(module_of(str(stub.relative_to(ROOT))))
        for node in ast.parse(stub.read_text()).body:
            for owner, each in [(module, node), *((getattr(module, node.name), each) for each in members_of(node))]:
                name = each.target.id if isinstance(each, ast.AnnAssign) else getattr(each, "name", "__class__")
                assert name.startswith("__") or hasattr(owner, name), f"{stub.name} declares {name}"


def members_of(node):
    return node.body if isinstance(node, ast.ClassDef) else []
