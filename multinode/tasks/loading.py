"""Find a task by name or path, and turn a mistake in it into a message that points at the line."""

import importlib
import importlib.machinery
import importlib.util
import inspect
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from multinode.cluster.watch.diagnosis import classify
from multinode.errors import InputError, JobError
from multinode.files import as_started
from multinode.tasks import Task, defines, hub

# Each built-in task is listed with the packages that it needs.
BUILT_IN = {"gpt": "numpy", "images": "pillow scikit-learn", "hf": "transformers"}


def locate(task: str) -> str:
    return task if task in BUILT_IN else os.path.abspath(os.path.expanduser(task))


def load(task: str) -> type[Task]:
    if task in BUILT_IN:
        try:
            module = importlib.import_module(f"multinode.tasks.{task}")
        except ModuleNotFoundError as error:
            raise InputError(f"--task={task} needs {error.name}: pip install {BUILT_IN[task]}") from None
    else:
        path = Path(task)
        if not as_started(path).is_file() or path.suffix.lower() != ".py":
            raise InputError(f"--task={task} is neither a Python file nor one of {', '.join(BUILT_IN)}")
        sys.path.insert(0, str(path.parent))  # so that it can import the files beside it
        # Under a name of its own, a file called random.py or torch.py replaces no other module.
        loader = importlib.machinery.SourceFileLoader("multinode_task", str(as_started(path)))
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(loader.name, loader))
        module.__file__, sys.modules[loader.name] = task, module
        with blame(path):
            loader.exec_module(module)

    own = [item for item in vars(module).values() if isinstance(item, type) and issubclass(item, Task)]
    own = [item for item in own if item.__module__ == module.__name__]
    leaves = [item for item in own if not any(item in other.__mro__[1:] for other in own)]
    if len(leaves) != 1:
        raise InputError(f"{task} must define one subclass of multinode.Task, and it has {len(leaves)}")
    for method in ("build_model", "datasets", "loss"):
        if not defines(leaves[0], method):
            raise InputError(f"{where(leaves[0])}: {leaves[0].__name__} has no method {method}()")
    return leaves[0]


def overridden(task: Task, method: str, than: str | None = None) -> bool:
    """Whether the method comes from a user's class, and not from one of ours.

    With `than`, that class must also be a subclass of the class that defines the method named `than`.
    """
    owners = [
        next(base for base in type(task).__mro__ if name in vars(base)) for name in (method, than) if name
    ]
    newer = not than or (owners[0] is not owners[1] and issubclass(owners[0], owners[1]))
    return newer and not owners[0].__module__.startswith("multinode.")


def where(thing: type | object) -> str:
    """file:line of a class or a method."""
    return f"{inspect.getfile(thing)}:{inspect.getsourcelines(thing)[1]}"  # type: ignore[arg-type]


@contextmanager
def blame(task: type[Task] | Path) -> Iterator[None]:
    """Report a mistake at the innermost line that is in the task's folder.

    A fault of the machine, such as a lost GPU, is raised unchanged, since a restart may cure it.
    """
    try:
        with hub.offline_if_unreachable():
            yield
    except JobError:
        raise
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        if classify(text)[0] != "error" or "allocate memory" in str(error):
            raise
        if isinstance(error, SyntaxError):
            raise InputError(f"{error.filename}:{error.lineno}: SyntaxError: {error.msg}") from None
        file = task if isinstance(task, Path) else Path(inspect.getfile(task))
        frames = [(frame.filename, frame.lineno or 0) for frame in traceback.extract_tb(error.__traceback__)]
        # torch raises a loader worker's exception again, with the worker's traceback as its text.
        if worker := re.search(r"Original Traceback.*\n((?: .*\n)+)((?s:.*))", text):
            frames += [(name, int(line)) for name, line in re.findall(r'File "(.*)", line (\d+)', worker[1])]
            text = worker[2].strip()
        folders, ours = (file.parent, as_started(file).parent), (__file__, os.path.abspath(sys.argv[0]))
        for name, line in reversed(frames):
            if Path(name).parent in folders and name not in ours:
                code = linecache.getline(name, line).strip()
                raise InputError(f"{name}:{line}: {text}\n    {code}") from None
        raise InputError(f"{file}: {text}") from None
