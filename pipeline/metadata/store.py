"""Connects to a workdir's ML Metadata: its own SQLite file, or a database server."""

import json
import os
import re
import secrets
import sqlite3
from collections.abc import Callable
from contextlib import closing
from functools import cache, wraps
from typing import Any
from urllib.parse import unquote

import ml_metadata as mlmd
from google.protobuf.message import Message
from ml_metadata.proto import metadata_store_pb2 as schema

from maskline.modules.config.passwords import redacted, reveal
from maskline.modules.config.runtime import STORE_ADDRESS
from maskline.modules.environment import native_output_silenced
from maskline.modules.errors import InputError
from maskline.modules.files import require_reachable, write_atomically
from maskline.pipeline.workdir import Workdir

STAND_IN = "\uf05c"  # from the private-use area, as Cygwin and WSL store a backslash

_FILE = "store.json"  # the address, so that later commands need no setting, and the workdir's mark in that store
_OWNER_TYPE = "workdir"


@cache
def protect_queries() -> None:
    """Hides backslashes from PostgreSQL's queries. It changes the client's class, since TFX makes clients of its
    own."""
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
    """Replaces text in a value. It makes a copy only if there is something to replace."""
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


def open_store(workdir: Workdir, address: str | None = None) -> mlmd.MetadataStore:
    connection = connection_to(workdir, address)
    try:
        return _connect(connection)
    except (RuntimeError, mlmd.errors.StatusError) as error:
        raise InputError(
            f"The history of {workdir.root} can't be opened: {error}\n"
            f"Check that you may read and write {workdir.metadata}, and that the disk has space."
        ) from error


def has_store(workdir: Workdir) -> bool:
    return workdir.metadata.exists() or (workdir.root / _FILE).exists()


def why_damaged(workdir: Workdir) -> str | None:
    """Checks the SQLite file. ML Metadata might meet the damage only after the training."""
    require_reachable(workdir.metadata)
    if not workdir.metadata.is_file():
        return None
    try:
        with closing(sqlite3.connect(f"{workdir.metadata.as_uri()}?mode=ro", uri=True)) as database:
            if database.execute("PRAGMA quick_check(1)").fetchone() == ("ok",):
                return None
    except sqlite3.OperationalError:  # busy, or not ours to read, which is no damage
        return None
    except (sqlite3.DatabaseError, UnicodeDecodeError):
        pass
    return (
        f"{workdir.metadata} is damaged. It holds the history of the runs. The served models are not in it, so "
        "`predict` and `rollback` still work.\n"
        f"Restore it from a backup. Or move it and the folder {workdir.artifacts} out of the workdir: "
        "the next run then starts a new history, and the live model stays."
    )


def _remembered_store(workdir: Workdir) -> dict[str, str]:
    path = workdir.root / _FILE
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise InputError(
            f"{path} is damaged. It says which database holds the history of the runs.\nRestore it from a backup."
        ) from error


def _connect(connection: schema.ConnectionConfig) -> mlmd.MetadataStore:
    with native_output_silenced():
        return mlmd.MetadataStore(connection)


def connection_to(workdir: Workdir, address: str | None = None) -> schema.ConnectionConfig:
    """Describes the connection. TFX logs that, so the password goes into the database client's usual variable."""
    known, connection = _remembered_store(workdir), schema.ConnectionConfig()
    found = STORE_ADDRESS.fullmatch(address or known.get("address", ""))
    if not found:
        if damage := why_damaged(workdir):
            raise InputError(damage)
        connection.sqlite.filename_uri = str(workdir.plain_root() / workdir.metadata.name)
        connection.sqlite.connection_mode = schema.SqliteMetadataSourceConfig.READWRITE_OPENCREATE
        return connection
    if workdir.metadata.exists():
        raise InputError(
            f"runtime.metadata_store is set, but {workdir.root} keeps its history in {workdir.metadata.name}.\n"
            "Leave the setting out, or start another --workdir."
        )

    mysql = found["kind"].lower() == "mysql"
    variable, port = "MYSQL_PWD" if mysql else "PGPASSWORD", int(found["port"] or (3306 if mysql else 5432))
    if found["password"]:
        os.environ[variable] = unquote(reveal(found["password"]))
    user = reveal(found["user"])
    account = {"host": found["host"].strip("[]"), "user": unquote(user)}
    if mysql:
        if account["host"].lower() == "localhost":  # MySQL's client would take it for a socket, whatever the port
            account["host"] = "127.0.0.1"
        connection.mysql.CopyFrom(schema.MySQLDatabaseConfig(port=port, database=found["database"], **account))
    else:
        protect_queries()
        connection.postgresql.CopyFrom(
            schema.PostgreSQLDatabaseConfig(port=str(port), dbname=found["database"], **account)
        )
    shown = f"{'mysql' if mysql else 'postgresql'}://{user}@{found['host']}:{port}/{found['database']}"
    try:
        _claim(_connect(connection), workdir, shown, known)
    except (RuntimeError, mlmd.errors.StatusError) as error:
        finding = re.sub(r"\s+", " ", str(error)).strip()
        on_mysql = (
            "\nOn MySQL 8, the user must be IDENTIFIED WITH mysql_native_password: the client knows no other kind."
        )
        raise InputError(
            f"The metadata store {redacted(shown)} can't be used: {finding}\n"
            f"Check that the server is up, and give the password in {variable} or in runtime.metadata_store."
            + on_mysql
            * mysql
        ) from error
    return connection


def _claim(store: mlmd.MetadataStore, workdir: Workdir, address: str, known: dict[str, str]) -> None:
    """Marks the database as this workdir's. Two workdirs in one would mix their runs and their caches."""
    owners = store.get_contexts_by_type(_OWNER_TYPE)
    if owners and owners[0].name != known.get("mark"):
        owner = owners[0].custom_properties["path"].string_value
        raise InputError(
            f"{address} holds the history of another workdir, {owner}.\nGive each workdir its own database."
        )
    if not owners and known.get("address", address) != address:
        raise InputError(
            f"The history of {workdir.root} is in {known['address']}, and {address} has none of it.\n"
            "Copy that database there first, or start another --workdir."
        )
    mark = known.get("mark") or secrets.token_hex(8)
    if known.get("address") != address:
        write_atomically(workdir.root / _FILE, json.dumps({"address": address, "mark": mark}))
    if not owners:
        owner_context = schema.Context(name=mark, type_id=store.put_context_type(schema.ContextType(name=_OWNER_TYPE)))
        owner_context.custom_properties["path"].string_value = ascii(str(workdir.root))[1:-1]
        store.put_contexts([owner_context])
