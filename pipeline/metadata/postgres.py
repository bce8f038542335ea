"""ML Metadata misquotes a backslash for PostgreSQL, so that the text after it runs as SQL. So none is sent."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import ml_metadata as mlmd
from google.protobuf.message import Message
from ml_metadata.proto import metadata_store_pb2 as schema

STAND_IN = "\uf05c"  # from the private-use area, as Cygwin and WSL store a backslash


@cache
def protect_queries() -> None:
    """For the class, since TFX makes clients of its own. Those of other databases are left as they are."""
    client, connect = mlmd.MetadataStore, mlmd.MetadataStore.__init__

    @wraps(connect)
    def connecting(store: mlmd.MetadataStore, config: Any, *others: Any, **options: Any) -> None:
        connect(store, config, *others, **options)
        if isinstance(config, schema.ConnectionConfig) and config.HasField("postgresql"):
            for name in dir(client):
                if name.startswith(("put_", "get_")):
                    setattr(store, name, _translating(getattr(store, name)))

    client.__init__ = connecting


def _translating(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        sent = {name: _replaced(value, "\\", STAND_IN) for name, value in options.items()}
        return _replaced(method(*_replaced(arguments, "\\", STAND_IN), **sent), STAND_IN, "\\")

    return call


def _replaced(value: Any, old: str, new: str) -> Any:
    """The value itself if it has nothing to replace, and otherwise a copy."""
    if isinstance(value, str):
        return value.replace(old, new)
    if type(value) in (list, tuple):
        return type(value)(_replaced(item, old, new) for item in value)
    if isinstance(value, Message) and old.encode() in value.SerializeToString():
        value = type(value).FromString(value.SerializeToString())
        _replace_in(value, old, new)
    return value


def _replace_in(message: Message, old: str, new: str) -> None:
    for field, value in message.ListFields():
        if isinstance(value, str):
            setattr(message, field.name, value.replace(old, new))
        elif field.message_type:
            is_map = field.message_type.GetOptions().map_entry
            for item in [value] if isinstance(value, Message) else value.values() if is_map else value:
                if isinstance(item, Message):
                    _replace_in(item, old, new)
