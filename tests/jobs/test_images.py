"""Jobs of the images task. Those marked `vision` need timm."""

import json
import shutil

import bare
import pictures
import pyarrow.parquet as pq
import pytest
import torch
from harness import ROOT, SUPPORT, Forked, beyond, column, rows, words
from pictures import CLASSES
from PIL import Image
from safetensors.torch import save_file

from multinode import InputError
from multinode.recipe.flags import precedence
from multinode.tasks.images import ImagesTask
from multinode.tasks.weights import build_model
from multinode.tools import export

SHORT = {"task": "images", "global_batch_size": 8, "max_steps": 4, "warmup_steps": 2, "lr": 1e-3}
SHORT |= {"grad_clip": 0.05, "log_every": 1, "accelerator": "cpu"}
RECIPE = {"augment": "randaugment", "label_smoothing": 0.1, "mixup": 0.4, "cutmix": 1.0}
AGAIN = {"resume": True, "accelerator": "cpu"}


@pytest.fixture
def pets(tmp_path):
    return pictures.write_folders(tmp_path / "pets")


@pytest.fixture
def timm():
    return pytest.importorskip("timm")


def test_broken_images_end_no_job_and_count_in_no_score_but_have_a_row(train, run, pets, tmp_path):
    pictures.truncate(pets / "train/cat/0.jpg")
    pictures.truncate(pets / "val/ant/0.jpg")
    flags = SHORT | {"data": pets, "image_size": 8, "width": 2, "max_steps": 5, "mixup": 0.4}
    log = train("vanilla", 2, flags, workers=1).ok().log
    assert "train/cat/0.jpg is not a readable image" in log and "val/ant/0.jpg is not a readable image" in log
    (pets / "val/ant/0.jpg").rename(tmp_path / "broken.jpg")
    train("lightning", 1, flags, run_name="alone").ok()
    for name in ("loss", "val_loss", "val_accuracy", "val_top5_accuracy"):
        assert column(run, name) == pytest.approx(column(run.with_name("alone"), name), abs=1e-5)

    new = shutil.copytree(pets / "val/bee", tmp_path / "new")  # with no labels
    shutil.move(tmp_path / "broken.jpg", new)
    shutil.rmtree(pets)
    flags = {"data": new, "output": "out", "accelerator": "cpu"}
    Forked(tmp_path, SUPPORT / "command.py", 2, flags, {"COMMAND": f"predict {run}"}).wait().ok()
    found = pq.read_table(tmp_path / "out").to_pydict()
    assert found["id"] == ["0.jpg", "1.jpg", "broken.jpg"]
    probabilities = torch.tensor(found["probabilities"])
    assert found["class"] == [*(CLASSES[label] for label in probabilities[:2].argmax(1)), None]
    assert probabilities[:2].sum(1).tolist() == pytest.approx([1, 1]) and probabilities[2].isnan().all()


@pytest.mark.vision
@pytest.mark.parametrize(
    "first, second", [("vanilla", "lightning"), beyond("lightning", "vanilla")], ids=["vanilla", "lightning"]
)
def test_the_recipe_keeps_one_curve_and_resumes_on_it(timm, train, run, pets, first, second):
    flags = SHORT | RECIPE | {"data": pets, "model": "test_convnext", "image_size": 32}
    train(first, 2, flags, strategy="fsdp", activation_checkpointing=True, workers=1, stop_after=2).ok()
    train(second, 1, AGAIN, strategy="ddp").ok()
    train(second, 1, flags, run_name="whole", batch_size=8).ok()
    whole = run.with_name("whole")
    for name in ("loss", "grad_norm"):
        assert column(run, name) == pytest.approx(column(whole, name), abs=1e-5, rel=1e-5)
    assert rows(run)[-1]["val_loss"] == pytest.approx(rows(whole)[-1]["val_loss"], abs=1e-5)


@pytest.mark.vision
def test_timm_loads_the_export_and_scores_as_the_run_did(timm, train, run, pets, tmp_path):
    flags = SHORT | {"data": pets, "model": "test_vit", "image_size": 32, "augment": "none"}
    train("vanilla", 1, flags).ok()
    bare.follows(run, flags)
    moved = pets.rename(tmp_path / "moved")
    export.main(run, tmp_path / "model", merge=False)

    model = timm.create_model(f"local-dir:{tmp_path / 'model'}", pretrained=True).eval()
    assert json.loads((tmp_path / "model/config.json").read_text())["label_names"] == CLASSES
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    files = pictures.files_of(moved, "val")
    logits = model(torch.stack([transform(Image.open(file)) for file in files]))
    labels = torch.tensor([CLASSES.index(file.parent.name) for file in files])
    scores = rows(run)[-1]
    assert torch.nn.functional.cross_entropy(logits, labels).item() == pytest.approx(scores["val_loss"], 1e-5)
    top5 = timm.utils.accuracy(logits, labels, (5,))[0].item() / 100
    assert top5 == pytest.approx(scores["val_top5_accuracy"])

    def start_from_export():
        task = ImagesTask(data=moved, model=str(tmp_path / "model"), weights="pretrained")
        assert task.datasets()[0][0][0].shape == (3, 32, 32)
        return build_model(task, 0)

    assert torch.equal(start_from_export().head.weight, model.head.weight)
    for split in ("train", "val"):
        (moved / split / "ant").rename(moved / split / "gnu")
    other = start_from_export()
    assert torch.equal(other.pos_embed, model.pos_embed)
    assert not torch.equal(other.head.weight, model.head.weight)


@pytest.mark.vision
@pytest.mark.parametrize("names", [None, ["b", "c", "a"], ["0", "1", "10", *"23456789"]], ids=str)
def test_a_pretrained_head_keeps_its_classes_in_its_own_order(timm, tmp_path, names):
    order = names or [str(number) for number in range(11)]
    model = timm.create_model("test_vit", num_classes=len(order))
    config = {"architecture": "test_vit", "num_classes": len(order), "pretrained_cfg": model.pretrained_cfg}
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(config | {"label_names": names}))
    save_file(model.state_dict(), tmp_path / "model/model.safetensors")
    data = pictures.write_shades(tmp_path / "data", [f"{name}/{n}.png" for name in order for n in range(2)])
    (data / "a.csv").write_text("path,label\n" + "".join(f"{name}/0.png,{name}\n" for name in order))
    flags = {"model": str(tmp_path / "model"), "weights": "pretrained"}
    for task in ImagesTask(data=data, **flags), ImagesTask(data=data / "a.csv", val_data=data, **flags):
        assert task.classes() == order and torch.equal(build_model(task, 0).head.weight, model.head.weight)
        val = task.datasets()[1]
        assert [order[label] for _, label in val] == [name.split("/")[0] for name in val.ids]
    assert ImagesTask(data=data, legacy_images=True, **flags).classes() == sorted(order)


@pytest.mark.vision
def test_a_model_gets_bytes_in_its_own_size_and_convolves_channels_last(timm, pets):
    task = ImagesTask(data=pets, model="resnet18")
    model, seen = task.build_model(), []
    model.layer1.register_forward_hook(lambda module, inputs, output: seen.append(output))
    batch, _ = task.collate([task.datasets()[0][index] for index in (0, 1)])
    assert batch.dtype == torch.uint8 and batch.shape == (2, 3, 224, 224) and model(batch).shape == (2, 6)
    assert seen[0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.vision
@pytest.mark.parametrize(
    "name, count",
    [("resnet50", 16), ("convnext_atto", 12), ("efficientnet_b0", 16), ("densenet121", 4), ("test_vit", 6)],
)
def test_blocks_are_found(timm, name, count):
    with torch.device("meta"):
        assert len(ImagesTask(model=name).blocks(timm.create_model(name))) == count


@pytest.mark.vision
@pytest.mark.parametrize(
    "name, message",
    [
        ("resnet_50", "Did you mean resnet50"),
        ("resnet50.nothing", "Invalid pretrained tag"),
        (".", "no config"),
    ],
)
def test_a_wrong_model_is_named(timm, name, message):
    with pytest.raises(InputError, match=message):
        ImagesTask(model=name).prepare()


@pytest.mark.vision
@pytest.mark.parametrize("preset", ["resnet50_imagenet", "vit_fine_tuning"])
def test_a_preset_names_a_model_and_a_recipe_that_exist(timm, pets, preset):
    task = precedence.read(words({"config": ROOT / f"configs/runs/{preset}.yaml", "data": pets})).task
    batch, shares = task.collate([task.datasets()[0][index] for index in (0, 9)])
    assert batch.shape == (2, 3, 224, 224) and shares.shape == (2, 6)
