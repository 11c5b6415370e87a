"""Divide the images into training and validation sets, and describe the result for the printed plan."""

import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from multinode.errors import InputError
from multinode.formats.images import folders
from multinode.formats.images.catalog import Catalog, Images, some

HELD_OUT = 5  # every fifth image validates, unless the data has a split for that
LEFT_OUT = {  # why an image is not used, by its split
    "train": "the training split",
    "val": "--val_data validates instead",
    "test": "the test split",
    None: "outside the training and the validation split",
}


def divide(catalog: Catalog, val_catalog: Catalog | None, legacy: bool) -> tuple[Images, Images]:
    """The training split, and the split to validate on, which is empty if there is none."""
    source = val_catalog or catalog
    val, test = source.split("val"), source.split("test")
    if not len(val) and (test.labels >= 0).any():  # a competition's test split has no labels
        val = test
    if not len(val) and val_catalog:
        val = val_catalog.split("train" if len(val_catalog.split("train")) else "test")

    train = catalog.split("train")
    if not len(train):
        advice = ". To ignore its column of splits, pass --split_field=none." * catalog.has_split_column
        raise InputError(f"--data: {catalog.path} has no split to train on{advice}")
    if not legacy:
        # Whoever gives the same images to both flags means to validate on the training data.
        if not (validates := train.among(val)).all():
            train = catalog.gather(train.numbers[~validates])
        refuse_doubts(catalog, val_catalog, train)
    refuse_unlabelled(train)
    if len(train.classes) < 2:
        nested = any("/" in group.folder for group in catalog.groups)
        advice = ". If its innermost folders are the classes, pass --class_folder=last." if nested else ""
        raise InputError(f"--data: {catalog.path} needs images of two or more classes{advice}")
    refuse_unlabelled(val)
    return train, val.with_classes(train.classes)


def doubts(catalog: Catalog, val_catalog: Catalog | None, train: Images) -> list[str]:
    """A sentence for each other way in which the data could be read, with the flag that decides."""
    return [*folders.doubts(catalog, train), *catalog.doubts, *(val_catalog.doubts if val_catalog else ())]


def refuse_doubts(catalog: Catalog, val_catalog: Catalog | None, train: Images) -> None:
    if found := doubts(catalog, val_catalog, train):
        raise InputError(f"the data can be read in two ways. {found[0]}")


def refuse_unlabelled(images: Images) -> None:
    if len(missing := np.flatnonzero(images.labels < 0)):
        raise InputError(
            f"{images.where(missing[0])} has no label. An image needs a class folder, as in "
            "FOLDER/CLASS/IMAGE, or a label in its row, whose column --label_field can name."
        )


def hold_out(images: Images, legacy: bool) -> tuple[Images, Images]:
    """Hold out every fifth image, counting class by class, since a table's labels may alternate."""
    if legacy:
        validates = np.arange(len(images)) % HELD_OUT == 0
        return images.take(~validates), images.take(validates)
    distinct = np.sort(np.unique(images.identities(images.store), return_index=True)[1])
    _, first, class_of, sizes = np.unique(
        images.labels[distinct], return_index=True, return_inverse=True, return_counts=True
    )
    # Classes are ordered by their first image, so that renumbering them does not change the split.
    order = np.argsort(first[class_of], kind="stable")
    chosen = order[::HELD_OUT]
    # If a class has only one image, that image is kept for training.
    val = images.take(np.sort(distinct[chosen[sizes[class_of[chosen]] > 1]]))
    return images.take(~images.among(val)), val


def describe(catalog: Catalog, val_catalog: Catalog | None, train: Images, val: Images) -> Iterator[str]:
    classes = np.array(train.classes, object)
    trained, validated = (np.bincount(images.labels, minlength=len(classes)) for images in (train, val))
    counted = [f"{name} ({count:,})" for name, count in zip(classes, trained, strict=True)]
    yield f"Training on {len(train):,} images of {len(classes):,} classes: {some(counted, 10)}."
    split = (
        catalog.groups[catalog.group_of[val.numbers[0]]].split if len(val) and not val_catalog else "train"
    )
    if val_catalog:
        yield f"  Validating on {len(val):,} images of {val_catalog.path}."
    elif split == "train":
        yield f"  Validating on {len(val):,} images: every fifth, since the data have no split for that."
    else:
        yield f"  Validating on {len(val):,} images of the {split} split."
    if shared := val.among(train).sum():
        yield f"  Warning: {shared:,} of the validation images are also trained on."
    elif (val_catalog or split != "train") and (shared := catalog.split("train").among(val).sum()):
        yield f"  {shared:,} images of the training data validate, and so are not trained on."
    for words, names in {
        "with no training image": classes[trained == 0],
        "with no validation image": classes[validated == 0],
        "that may be one, spelt in several ways": spelt_alike(train.classes),
    }.items():
        if len(names):
            yield f"  Classes {words}: {some(list(names))}."

    for source in filter(None, (catalog, val_catalog)):
        yield from (f"  {line}" for line in (*source.describe_others(), *source.notes))
        for split, reason in LEFT_OUT.items():
            images = source.split(split)
            for used in (train, val):
                images = images.take(~images.among(used)) if len(images) else images
            if len(images):
                more = f" and {len(images) - 1:,} more" if len(images) > 1 else ""
                yield f"  Leaving out {images.where(0)}{more}: {reason}."


def spelt_alike(classes: Sequence[str]) -> list[str]:
    spellings: dict[str, list[str]] = {}
    for name in classes:
        letters = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name).casefold()))
        spellings.setdefault(letters.replace(" ", "").lstrip("0"), []).append(name)
    return [name for names in spellings.values() if len(names) > 1 for name in names]
