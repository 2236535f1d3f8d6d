"""AdmissionReview and ConversionReview, as the API server sends them and wants them answered."""

from collections.abc import Callable, Sequence
from typing import Annotated, Literal, TypeVar

import msgspec

from decklog.data.nesting import at_any_depth
from decklog.data.streams.admissions import User

T = TypeVar("T")

_ADMISSION = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
_CONVERSION = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "ConversionReview"}
_NULL = msgspec.Raw(b"null")
_Uid = Annotated[str, msgspec.Meta(min_length=1, max_length=128)]
_encode = msgspec.json.Encoder().encode


class Malformed(Exception):
    """The request is not one that an API server would send. The message quotes none of its objects."""


class _Kind(msgspec.Struct, gc=False):
    group: str
    version: str
    kind: str


class _Resource(msgspec.Struct, gc=False):
    resource: str = ""


class _Options(msgspec.Struct, rename="camel", gc=False):
    field_manager: str = ""


class AdmissionRequest(msgspec.Struct, rename="camel"):
    uid: _Uid
    kind: _Kind
    operation: Literal["CREATE", "UPDATE", "DELETE", "CONNECT"]
    user_info: User
    resource: _Resource = msgspec.field(default_factory=_Resource)
    name: str = ""
    namespace: str = ""
    sub_resource: str = ""
    object: msgspec.Raw = _NULL
    old_object: msgspec.Raw = _NULL
    dry_run: bool = False
    options: _Options | None = None

    def bodies(self) -> tuple[bytes, bytes]:
        """The new and the old object, each empty if the operation has none."""
        new = b"" if self.operation == "DELETE" else _object(self.object, "object")
        return new, b"" if self.operation in ("CREATE", "CONNECT") else _object(self.old_object, "oldObject")


class ConversionRequest(msgspec.Struct):
    uid: _Uid
    wanted: str = msgspec.field(name="desiredAPIVersion")
    objects: list[msgspec.Raw] | None = None


class _AdmissionReview(msgspec.Struct, rename="camel"):
    api_version: Literal["admission.k8s.io/v1"]
    request: AdmissionRequest


class _ConversionReview(msgspec.Struct, rename="camel"):
    api_version: Literal["apiextensions.k8s.io/v1"]
    request: ConversionRequest


class _Allowance(msgspec.Struct, rename="camel", omit_defaults=True, gc=False):
    uid: str
    allowed: bool
    patch_type: str = ""
    patch: bytes = b""  # Bytes are written as base64.
    warnings: Sequence[str] = ()


class _Allowed(msgspec.Struct, rename="camel", gc=False):
    """Nearly every answer is one, and a struct is quicker to write than the dict of a refusal."""

    response: _Allowance
    api_version: str = _ADMISSION["apiVersion"]
    kind: str = _ADMISSION["kind"]


_admission = at_any_depth(msgspec.json.Decoder(_AdmissionReview).decode)
_conversion = at_any_depth(msgspec.json.Decoder(_ConversionReview).decode)


def admission_request(body: bytes) -> AdmissionRequest:
    return _read(_admission, body, "an AdmissionReview").request


def conversion_request(body: bytes) -> ConversionRequest:
    return _read(_conversion, body, "a ConversionReview").request


def allowing(uid: str, *, patch: bytes = b"", warnings: Sequence[str] = ()) -> bytes:
    return _encode(_Allowed(_Allowance(uid, True, "JSONPatch" if patch else "", patch, warnings or ())))


def refusing(uid: str, message: str, *, denied: bool, warnings: Sequence[str] = ()) -> bytes:
    """A request that was not `denied` could not be reviewed, and may be worth sending again."""
    code, reason = (403, "Forbidden") if denied else (500, "InternalError")
    status = {"code": code, "reason": reason, "message": message}
    response = {"uid": uid, "allowed": False, "status": status, "warnings": warnings}
    return _encode(_ADMISSION | {"response": response})


def converted(uid: str, objects: Sequence[bytes]) -> bytes:
    response = {"uid": uid, "result": {"status": "Success"}, "convertedObjects": [*map(msgspec.Raw, objects)]}
    return _encode(_CONVERSION | {"response": response})


def unconverted(uid: str, message: str) -> bytes:
    return _encode(
        _CONVERSION | {"response": {"uid": uid, "result": {"status": "Failure", "message": message}}}
    )


def _read(decode: Callable[[bytes], T], body: bytes, what: str) -> T:
    try:
        return decode(body)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Malformed(f"this is not {what} of version v1: {str(error)[:200]}") from None
    except RecursionError:
        raise Malformed(f"this is not {what} of version v1: it is nested too deeply") from None


def _object(raw: msgspec.Raw, name: str) -> bytes:
    if not (body := bytes(raw)).startswith(b"{"):
        raise Malformed(f"request.{name} must be an object for this operation")
    return body
