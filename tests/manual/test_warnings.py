"""``vignettes/warnings.md`` has an entry for each warning in the source, and for no other.

An entry's heading is some words of its message, with … for any between them.
"""

import ast
import re
from importlib import import_module
from itertools import product

from tests.manual.pages import ROOT

PACKAGE = ROOT / "pynlmeode"
# Messages are given to ``warn``, or first gathered in lists. These are the names of such lists, and of the functions
# that make or take them.
CARRIERS = "warn|warnings?|messages|remarks|cautions|doubts|saying|flip_flop"
# A control stream's notes are warned of too.
CARRIERS_BY_FOLDER = {"nonmem": f"{CARRIERS}|notes", "code": f"{CARRIERS}|notes|lost_derivatives|long_lag_note"}
LEAST_WORDS = 4  # a text with fewer only passes another message on
UNKNOWN = "{}"


def spellings(node, assigned):
    """Each text that an expression can give. ``assigned`` has the expressions that each local name is given."""
    match node:
        case ast.Constant(value=str() as text):
            return [text]
        case ast.JoinedStr(values=parts):
            return ["".join(texts) for texts in product(*(spellings(part, assigned) for part in parts))]
        case ast.FormattedValue(value=inner) | ast.Subscript(value=inner) | ast.ListComp(elt=inner):
            return spellings(inner, assigned)
        case ast.Name(id=name) if name in assigned:
            others = {key: values for key, values in assigned.items() if key != name}
            choices = assigned[name]
            return list({text for choice in choices for text in spellings(choice, others)})
        case ast.IfExp(body=first, orelse=second):
            choices = [first, second]
        case ast.List(elts=choices) | ast.Tuple(elts=choices) | ast.Dict(values=choices):
            pass
        case _:
            choices = []
    return list({text for choice in choices for text in spellings(choice, assigned)}) or [UNKNOWN]


def carried(function, carriers):
    """The expressions in a function that are, or hold, a warning's message."""
    is_carrier = re.compile(rf"(^|[._'])({carriers})('\])?$").search
    for node in ast.walk(function):
        match node:
            case ast.Call(func=called) if is_carrier(ast.unparse(called).removesuffix(".append")):
                yield from node.args
            case ast.keyword(arg=str() as name) if is_carrier(name):
                yield node.value
            case ast.Assign(targets=[name]) | ast.AugAssign(target=name) if is_carrier(ast.unparse(name)):
                yield node.value
            case ast.Return() | ast.Yield() if is_carrier(function.name):
                yield node.value


def assignments(nodes):
    assigned = {}
    for node in nodes:
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            assigned.setdefault(node.targets[0].id, []).append(node.value)
    return assigned


def imported_texts(module):
    """The same for the package's constants that a module imports, where they are text."""
    imports = [node for node in module.body if isinstance(node, ast.ImportFrom) and node.module.startswith("pynlmeode")]
    values = {alias.name: vars(import_module(node.module)).get(alias.name) for node in imports for alias in node.names}
    return {name: [ast.Constant(value)] for name, value in values.items() if isinstance(value, str)}


def messages_in(source, carriers=CARRIERS):
    module = ast.parse(source)
    constants = imported_texts(module) | assignments(module.body)
    for function in ast.walk(module):
        if not isinstance(function, ast.FunctionDef):
            continue
        assigned = constants | assignments(ast.walk(function))
        for node in carried(function, carriers):
            yield from (text for text in spellings(node, assigned) if len(re.findall(r"\w+", text)) >= LEAST_WORDS)


def test_messages_are_found_however_they_are_put_together():
    source = """
def check(data, messages):
    fault = "is too high" if data else "is too low"
    warn(f"The dose {fault}.", DataWarning)
    messages.append(f"Subject {data.name} has no dose.")
    raise DataError("This is not a warning.")
"""
    assert set(messages_in(source)) == {"The dose is too high.", "The dose is too low.", "Subject {} has no dose."}


def messages_by_file():
    for path in PACKAGE.rglob("*.py"):
        if path.parent.name != "report":  # which only repeats a fit's
            carriers = CARRIERS_BY_FOLDER.get(path.parent.name, CARRIERS)
            yield from ((text, path.name) for text in messages_in(path.read_text(encoding="utf-8"), carriers))


def test_each_warning_has_an_entry_and_each_entry_a_warning():
    messages = dict(messages_by_file())
    headings = re.findall(r"^### (.*)", (ROOT / "vignettes" / "warnings.md").read_text(encoding="utf-8"), re.MULTILINE)
    patterns = {heading: re.compile(".*".join(map(re.escape, heading.split(" … ")))) for heading in headings}
    unexplained = {text: name for text, name in messages.items() if not any(p.search(text) for p in patterns.values())}
    never_given = [heading for heading, pattern in patterns.items() if not any(map(pattern.search, messages))]
    assert (unexplained, never_given) == ({}, [])
