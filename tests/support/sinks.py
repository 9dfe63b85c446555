"""Reads back what TensorBoard and Weights & Biases were given."""

import json
import struct

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

# A W&B log is in LevelDB's format, after a header of its own. The package has no reader for it.
_BLOCK, _FILE_HEADER, _RECORD_HEADER, _WHOLE, _LAST = 32768, 7, 7, 1, 4


def curves(folder):
    """Returns each tag's steps and values, with any that are repeated or out of order."""
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}, purge_orphaned_data=False).Reload()
    return {
        tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


def steps(folder, tag):
    return [step for step, _ in curves(folder)[tag]]


def wandb_records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = path.read_bytes(), _FILE_HEADER, b""
    while at + _RECORD_HEADER <= len(data):
        if (left := -at % _BLOCK) and left < _RECORD_HEADER:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        at += _RECORD_HEADER + size
        whole += data[at - size : at]
        if kind in (_WHOLE, _LAST):
            yield Record.FromString(whole)
            whole = b""


def wandb_history(path):
    """Returns the rows that were logged."""
    rows = [each.history.item for each in wandb_records(path) if each.HasField("history")]
    return [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in rows]
