"""Find a task by name or path, and turn a mistake in it into a message that points at the line."""

import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from multinode.errors import InputError, JobError
from multinode.files import as_started
from multinode.tasks import Task, defines

BUILT_IN = {"gpt": "numpy", "images": "pillow scikit-learn", "hf": "transformers"}  # and what they need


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
    """Whether a user's class has the method. With `than`, it must be newer than that method."""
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
    """Report an exception at the innermost line that is in the task's folder."""
    try:
        yield
    except (JobError, MemoryError):
        raise
    except Exception as error:
        file = task if isinstance(task, Path) else Path(inspect.getfile(task))
        if isinstance(error, SyntaxError):
            raise InputError(f"{error.filename}:{error.lineno}: SyntaxError: {error.msg}") from None
        folders = file.parent, as_started(file).parent
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).parent in folders]
        own = [frame for frame in own if frame.filename not in (__file__, os.path.abspath(sys.argv[0]))]
        if "allocate memory" in str(error):
            raise
        place = f"{own[-1].filename}:{own[-1].lineno}" if own else str(file)
        code = f"\n    {own[-1].line}" if own else ""
        raise InputError(f"{place}: {type(error).__name__}: {error}{code}") from None
