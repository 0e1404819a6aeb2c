"""A function's signature and docstring as a JSON schema, and arguments checked against it."""

import functools
import inspect
import re
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

import docstring_parser
import pydantic
import pydantic_core
import typing_extensions
from anyascii import anyascii
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from turnkeep.tools.arguments import mended
from turnkeep.util.jsonio import Json, dumps

_Parameter = inspect.Parameter
_MAX_MENDS = 5


class Untitled(GenerateJsonSchema):
    """Titles repeat the names, and are paid for in every request."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Signature:
    """Raises whatever the annotations raise; `Tool` words that for the user."""

    def __init__(
        self, function: Callable[..., Any], context_type: type, *, is_described: bool
    ) -> None:
        """With `is_described`, the tool has a schema of its own, and no type need resolve."""
        documented = function.func if isinstance(function, functools.partial) else function
        # What a partial binds is the program's choice, so the model must not see or replace it.
        bound = function.keywords if isinstance(function, functools.partial) else {}
        # An editor's clean-up of line ends must not change the tool, and so the cached prefix.
        lines = (inspect.getdoc(documented) or "").splitlines()
        docstring = docstring_parser.parse("\n".join(line.rstrip() for line in lines))
        described = {each.arg_name: each.description for each in docstring.params}
        parameters = inspect.signature(function).parameters.values()

        self.name = anyascii(getattr(documented, "__name__", type(documented).__name__))
        self.description = (docstring.description or "").strip()
        self._parameters = [
            each
            for each in parameters
            if each.name not in bound
            and each.kind not in (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)
        ]
        names = _Names(documented)
        self._context_names = {
            each.name for each in self._parameters if _is_context(each, context_type, names)
        }
        offered = [
            resolved
            for each in self._parameters
            if each.name not in self._context_names
            and (resolved := _resolved(each, names, is_described=is_described))
        ]
        self._has_default = {each.name: each.default is not _Parameter.empty for each in offered}
        # Fields go by aliases, since `_id`, `json` and `schema` are fine names for a parameter.
        fields: dict[str, Any] = {
            f"field_{each.name}": _field(each, described.get(each.name)) for each in offered
        }
        takes_any = any(each.kind is _Parameter.VAR_KEYWORD for each in parameters)
        self._reserved = {*bound, *(each.name for each in self._parameters)} - {*self._has_default}
        config = pydantic.ConfigDict(extra="allow" if takes_any else "forbid")
        self._model = pydantic.create_model("Arguments", __config__=config, **fields)

    def schema(self) -> Json:
        schema: Json = self._model.model_json_schema(schema_generator=Untitled)
        del schema["title"]
        return schema

    def bind(self, arguments: Json, context: object) -> tuple[list[Any], Json]:
        """Positional and keyword arguments. Raises ValueError in words that a model can act on."""
        checked = self._validate(arguments)
        positional = []
        named = {k: v for k, v in (checked.model_extra or {}).items() if k not in self._reserved}
        for each in self._parameters:
            if each.name in self._context_names:
                value = context
            elif f"field_{each.name}" not in checked.model_fields_set and _has_plain_default(each):
                value = each.default  # pydantic's is a copy, and a tool may write to its default.
            else:
                value = getattr(checked, f"field_{each.name}")
            if each.kind is _Parameter.POSITIONAL_ONLY:
                positional.append(value)
            else:
                named[each.name] = value
        return positional, named

    def as_received(self, arguments: Json) -> Json:
        """The arguments as the function would get them, converted and with defaults, as JSON."""
        return dict(self._validate(arguments).model_dump(mode="json", by_alias=True, fallback=repr))

    def _validate(self, arguments: Json) -> Any:
        """By JSON's rules, under which even a strict model takes a string for a date."""
        first_problem = None
        for _ in range(_MAX_MENDS):
            try:
                return self._model.model_validate_json(dumps(arguments))
            except pydantic.ValidationError as error:
                first_problem = first_problem or explain(error)
                better = mended(arguments, error.errors(include_url=False), self._has_default)
            if better == arguments:
                break
            arguments = better
        raise ValueError(f"{first_problem}. It takes: {', '.join(self._has_default) or 'nothing'}")


class _Names(dict[str, Any]):
    """What a postponed annotation may name. Those of a nested function live in a frame."""

    def __init__(self, function: Any) -> None:
        function = inspect.unwrap(function)
        module = sys.modules.get(getattr(function, "__module__", None) or "")
        self.globals: Json = getattr(function, "__globals__", None) or getattr(
            module, "__dict__", {}
        )
        if owner := getattr(function, "__self__", None):
            self.update(vars(owner if isinstance(owner, type) else type(owner)))
            for name in [name for name, value in self.items() if not isinstance(value, type)]:
                del self[name]
        home, frame = getattr(function, "__qualname__", ""), inspect.currentframe()
        while frame:
            if home.startswith(f"{frame.f_code.co_qualname}.<locals>."):
                self.update({**frame.f_locals, **self})
            frame = frame.f_back

    def resolve(self, annotation: Any) -> Any:
        holder = types.SimpleNamespace(__annotations__={"it": annotation})
        return typing.get_type_hints(holder, self.globals, self, include_extras=True)["it"]


def _is_context(parameter: _Parameter, context_type: type, names: _Names) -> bool:
    try:
        return _mentions(names.resolve(parameter.annotation), context_type)
    except Exception:  # What it holds, or it itself, may be imported for type checkers alone.
        return bool(re.search(rf"\b{context_type.__name__}\b", str(parameter.annotation)))


def _resolved(parameter: _Parameter, names: _Names, *, is_described: bool) -> _Parameter | None:
    """None for an option that no model could give, such as `client: Client | None = None`."""
    if parameter.annotation is _Parameter.empty:
        is_data = not _has_plain_default(parameter) or _is_data(parameter.default)
        return parameter if is_data or is_described else None
    try:
        annotation = checkable(names.resolve(parameter.annotation))
        pydantic.TypeAdapter(annotation).json_schema(schema_generator=Untitled)
    except Exception as error:
        if is_described:
            return parameter.replace(annotation=Any)
        if _has_plain_default(parameter):
            return None
        raise ValueError(f"its parameter {parameter.name}: {error}") from None
    return parameter.replace(annotation=annotation)


def _is_data(value: Any) -> bool:
    try:
        pydantic_core.to_jsonable_python(value)
    except ValueError:
        return type(value) is object  # A mark for "not given".
    return True


def checkable(annotation: Any) -> Any:
    """Before Python 3.12, pydantic refuses `typing.TypedDict`, so such a class is made anew."""
    if sys.version_info >= (3, 12):
        return annotation
    if typing.is_typeddict(annotation):
        return _remade(annotation)
    given, origin = typing.get_args(annotation), typing.get_origin(annotation)
    if (arguments := tuple(map(checkable, given))) == given:
        return annotation
    generic: Any = typing.Union if origin is types.UnionType else origin
    return generic[arguments if len(arguments) > 1 else arguments[0]]


def _remade(typed_dict: Any) -> Any:
    hints, total = typing.get_type_hints(typed_dict, include_extras=True), typed_dict.__total__
    fields = {name: checkable(hint) for name, hint in hints.items()}
    # A key may come from a base class with another `total`.
    mark: Any = typing.NotRequired if total else typing.Required
    for name in typed_dict.__optional_keys__ if total else typed_dict.__required_keys__:
        fields[name] = mark[fields[name]]
    make: Any = typing_extensions.TypedDict
    made = make(typed_dict.__name__, fields, total=total)
    made.__doc__ = typed_dict.__doc__
    return made


def explain(error: pydantic.ValidationError) -> str:
    problems = error.errors(include_url=False, include_input=False)[:20]
    return "; ".join(f"{'.'.join(map(str, p['loc'])) or 'value'}: {p['msg']}" for p in problems)


def _mentions(annotation: Any, wanted: type) -> bool:
    origin = typing.get_origin(annotation) or annotation
    return origin is wanted or any(_mentions(each, wanted) for each in typing.get_args(annotation))


def _has_plain_default(parameter: _Parameter) -> bool:
    return not (parameter.default is _Parameter.empty or isinstance(parameter.default, FieldInfo))


def _field(parameter: _Parameter, description: str | None) -> tuple[Any, Any]:
    annotation = Any if parameter.annotation is _Parameter.empty else parameter.annotation
    if isinstance(parameter.default, FieldInfo):
        annotation = typing.Annotated[annotation, parameter.default]
    details: Json = {"description": description} if description else {}
    if _has_plain_default(parameter):
        details["default"] = parameter.default
    return annotation, pydantic.Field(alias=parameter.name, **details)
