"""Redirects the libraries that open their files in C, C++ or Rust, unseen by Python."""

import os
from collections.abc import Callable
from typing import Any

from .file_calls import is_path
from .shadow import Shadow
from .wrapping import changing, wrap

# The module, the function, and the position and keyword of its path.
_WRITERS = (
    ("torch.serialization", "save", 1, "f"),
    ("torch.jit", "save", 1, "f"),
    ("torch.jit", "ScriptModule.save", 1, "f"),
    ("torch.jit", "RecursiveScriptModule.save", 1, "f"),
    ("torch.export", "save", 1, "f"),
    ("torch.autograd.profiler", "profile.export_chrome_trace", 1, "path"),
    ("safetensors", "serialize_file", 1, "filename"),
    ("tokenizers", "Tokenizer.save", 1, "path"),
    ("cv2", "imwrite", 0, "filename"),
    ("pyarrow.parquet", "ParquetWriter.__init__", 1, "where"),
)
_READERS = (
    ("torch.serialization", "load", 0, "f"),
    ("torch.jit", "load", 0, "f"),
    ("torch.export", "load", 0, "f"),
    ("safetensors", "safe_open", 0, "filename"),
    ("tokenizers", "Tokenizer.from_file", 0, "path"),
    ("cv2", "imread", 0, "filename"),
    ("pyarrow", "memory_map", 0, "path"),
    ("pyarrow.parquet", "read_table", 0, "source"),
)
_SQLITE_SUFFIXES = ("-wal", "-journal", "")  # the first two may hold what is not yet in the last


def redirect_native_writers(shadow: Shadow) -> None:
    def to_read(path: Any) -> Any:
        return shadow.to_read(path) if _is_local(path) else path

    def to_write(path: Any) -> Any:
        return shadow.to_write(path, keep=False) if _is_local(path) else path

    def open_hdf5(
        real: Callable[..., Any], file: Any, name: Any, mode: str = "r", *a: Any, **k: Any
    ) -> Any:
        if is_path(name):
            name = to_read(name) if mode == "r" else shadow.to_write(name, keep=mode != "w")
        return real(file, name, mode, *a, **k)

    def open_lmdb(real: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("readonly"):  # it would still write its lock file
            return real(to_read(path), *args, **kwargs | {"lock": False})
        return real(shadow.to_write_whole(os.path.realpath(path)), *args, **kwargs)

    for change, functions in ((to_write, _WRITERS), (to_read, _READERS)):
        for module, name, position, keyword in functions:
            wrap(module, name, changing(position, keyword, change))
    wrap("h5py", "File.__init__", open_hdf5)
    wrap("lmdb", "open", open_lmdb)
    wrap("sqlite3.dbapi2", "connect", changing(0, "database", lambda name: _database(shadow, name)))


def _is_local(path: Any) -> bool:
    return is_path(path) and "://" not in os.fsdecode(path)


def _database(shadow: Shadow, name: Any) -> str:
    from urllib.parse import quote, unquote, urlsplit

    name = os.fsdecode(name)
    uri = urlsplit(name) if name.startswith("file:") else None
    path = unquote(uri.path) if uri else name
    if path in ("", ":memory:") or (uri and "mode=memory" in uri.query):
        return name
    if uri and "mode=ro" in uri.query:
        place = os.fsdecode(shadow.to_read(path))
    else:
        *_, place = (shadow.to_write(path + suffix) for suffix in _SQLITE_SUFFIXES)
    return f"file:{quote(place)}?{uri.query}" if uri else place
