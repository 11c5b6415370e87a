"""Write and read chunks of tensors as ordinary torch.distributed.checkpoint data."""

import pickle
import warnings
from pathlib import Path, PurePath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Size, Tensor
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from multinode.checkpoint.state import Chunk
from multinode.errors import InputError

# The only names that the pickle in a checkpoint's .metadata needs. Any other name is refused.
HARMLESS = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
}


def write(chunks: list[Chunk], folder: Path, group: ProcessGroup) -> None:
    """All ranks call this together, each with its own chunks."""
    writer = Writer(folder, sync_files=True, per_thread_copy_ahead=0)  # never touches the GPU
    dcp.save({}, storage_writer=writer, planner=Saving(chunks), process_group=group)


def read(chunks: list[Chunk], folder: Path) -> None:
    """Fill these chunks, however the ranks that wrote them had split the tensors."""
    warnings.filterwarnings("ignore", message="torch.distributed is disabled")  # each rank reads by itself
    dcp.load({}, storage_reader=Reader(folder), planner=Loading(chunks), no_dist=True)


def contents(folder: Path) -> dict[str, Tensor]:
    """The shape and type of each saved tensor, as a meta tensor."""
    entries = Reader(folder).read_metadata().state_dict_metadata
    return {
        key: torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
        for key, entry in entries.items()
        if isinstance(entry, dcp.TensorStorageMetadata)
    }


def box(chunk: Chunk) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(Size(chunk.offsets), chunk.tensor.shape)


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib"):  # the path at which it was saved; Python 3.13 moved the class
            return PurePath
        if name not in HARMLESS.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


class Reader(dcp.FileSystemReader):
    """torch's own reader unpickles .metadata freely, so someone else's checkpoint could run code."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        path = Path(self.path) / ".metadata"
        try:
            with path.open("rb") as file:
                metadata: dcp.Metadata = Unpickler(file).load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise InputError(f"{path} is not a checkpoint's metadata, and was not loaded: {error}") from None
        return metadata


class Writer(dcp.FileSystemWriter):
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            # torch.save hides a full disk behind an error of its own, and only that would reach rank 0.
            raise error.__context__ or error from None


class Saving(dcp.DefaultSavePlanner):
    def __init__(self, chunks: list[Chunk]) -> None:
        super().__init__(flatten_state_dict=False)
        self.items, self.views = [], {}
        for chunk in chunks:
            index = MetadataIndex(chunk.key, chunk.offsets)
            data = TensorWriteData(box(chunk), TensorProperties(chunk.tensor.dtype), Size(chunk.shape))
            self.items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
            self.views[index] = chunk.tensor

    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan(self.items)

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        return self.views[write_item.index]


class Loading(dcp.DefaultLoadPlanner):
    def __init__(self, chunks: list[Chunk]) -> None:
        super().__init__(flatten_state_dict=False)
        self.chunks = {MetadataIndex(chunk.key, chunk.offsets): chunk for chunk in chunks}

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata
        saved: dict[str, Any] = self.metadata.state_dict_metadata
        items = []
        for index, chunk in self.chunks.items():
            items += create_read_items_for_chunk_list(index.fqn, saved[index.fqn], [box(chunk)])
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.chunks[index].tensor
