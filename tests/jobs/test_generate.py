"""multinode generate."""

import os
import sys

import pytest

from multinode.errors import InputError
from multinode.tools import export, generate

AGAIN = {"resume": True, "accelerator": "cpu"}


def test_the_tools_serve_a_model_of_bytes_without_the_extras(train, shell, tiny, run):
    train("vanilla", 1, tiny, max_steps=5).ok()
    code = """if True:
        import importlib, pkgutil, sys
        extras = "transformers peft datasets pyarrow torchdata matplotlib PIL sklearn deepspeed fairscale"
        sys.modules.update(dict.fromkeys(extras.split()))
        from multinode import tools
        for tool in pkgutil.iter_modules(tools.__path__):
            if tool.name not in ("pack", "predict"):
                importlib.import_module("multinode.tools." + tool.name)
        tools.main()
    """
    generated = shell(sys.executable, "-c", code, "generate", run, "--prompt=the queue", "--tokens=3")
    assert generated.wait().ok().log.startswith("the queue")
    shell(sys.executable, "-c", code, "pack", ".", "out").wait().refused("pip install 'pillow")
    shell(sys.executable, "-c", code, "predict", run, "--output=out").wait().refused("pip install pyarrow")


def test_generate_continues_what_the_model_has_learnt(train, tiny, run, tmp_path, capsys):
    (tmp_path / "text.txt").write_text("one two three. " * 200)
    train("vanilla", 1, tiny, data="text.txt", max_steps=200, lr=1e-2, weight_decay=0, eval_every=0).ok()
    options = {"top_k": 0, "seed": 0, "chat": False, "tokenizer": None}
    generate.main(run, "one tw", tokens=24, temperature=0, **options)
    assert capsys.readouterr().out == "one two three. one two three. \n"
    with pytest.raises(InputError, match="chat template"):
        generate.main(run, "one", tokens=1, temperature=1, **options | {"chat": True})

    before = os.umask(0o027)
    export.main(run, tmp_path / "weights.safetensors", merge=False)
    os.umask(before)
    assert (tmp_path / "weights.safetensors").stat().st_mode & 0o777 == 0o640
