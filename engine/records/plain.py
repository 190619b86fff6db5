"""The base of records and commands. It needs only the standard library, as the probe does."""

import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_: bool) -> Any:
        return lambda kind: kind


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Plain:
    """Each subclass is a frozen dataclass whose fields are given by keyword.

    An instance holds only the fields that it was given, and finds the others on its class. That
    makes it several times cheaper to build and to send than the usual dataclass. A default list is
    thus shared, so never change a field in place.
    """

    TAG: ClassVar[str] = ""  # names its type on the socket and in a recording
    DEFAULTS: ClassVar[dict[str, Any]] = {}  # every field in order, with MISSING if it is required
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls, tag: str = "") -> None:
        cls.TAG = tag or cls.__name__
        own = {name: vars(cls).get(name) for name in cls.__annotations__}
        containers = {name: value for name, value in own.items() if isinstance(value, list | dict)}
        for name, value in containers.items():
            setattr(cls, name, dataclasses.field(default_factory=value.copy))
        cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` would work one out, slowly
        dataclasses.dataclass(cls, init=False, repr=False, eq=False, kw_only=True)
        for name, value in containers.items():
            setattr(cls, name, value)
        names = [field.name for field in dataclasses.fields(cls)]
        cls.DEFAULTS = {name: getattr(cls, name, dataclasses.MISSING) for name in names}

    def __init__(self, /, **fields: Any) -> None:
        _set_fields(self, fields)

    def __setattr__(self, name: str, value: object) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.as_dict() == other.as_dict()

    def __hash__(self) -> int:
        return hash(tuple(self.as_dict().values()))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.as_dict().items())
        return f"{type(self).__name__}({fields})"

    def as_dict(self) -> dict[str, Any]:
        return self.DEFAULTS | self.__dict__


_set_fields = vars(Plain)["__dict__"].__set__
