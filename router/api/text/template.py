"""A model's chat template, run in a sandbox with the helpers that transformers gives it."""

import json
import re
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from protocol.errors import StartupError
from router.api.errors import BadRequestError, quote

_PROBE = "segue_probe"
_PROBE_ID = "a" * 9


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Judges each attribute once for each type. Jinja's own check is half of a long chat's time."""

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        self._safe: set[tuple[type, str]] = set()

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if (key := (type(obj), attr)) not in self._safe or isinstance(obj, type):
            if not super().is_safe_attribute(obj, attr, value):
                return False
            self._safe.add(key)
        return True


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


class CallArguments(dict[str, Any]):
    """Most templates take a call's arguments as an object, and some add them to a string."""

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)

    def __radd__(self, text: str) -> str:
        return text + str(self)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        if not source.strip():
            raise StartupError("the chat template is empty")
        sandbox = _Sandbox()
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(
            special_tokens,
            raise_exception=_raise,
            strftime_now=lambda pattern: datetime.now().strftime(pattern),
        )
        try:
            self._template = sandbox.from_string(source)
        except TemplateSyntaxError as error:
            raise StartupError(f"chat template, line {error.lineno}: {error.message}") from error
        self._globals = dict(sandbox.globals)
        self.shows_developer = bool(re.search(r"""["']developer["']""", source))
        self._probe()

    def render(self, variables: dict[str, Any]) -> str:
        template = self._template
        try:
            # `Template.render` spends longer on copying its globals than on a short chat.
            context = template.new_context(self._globals | variables, shared=True)
            return "".join(template.root_render_func(context))
        except Exception as error:  # a template is a program, and may fail in any way
            problem = f"does not fit the model's chat template: {quote(error)}"
            raise BadRequestError("messages", problem) from error

    def _probe(self) -> None:
        """Finds out what the template would refuse or silently leave out."""
        user = {"role": "user", "content": "?"}
        function = {"name": _PROBE, "description": "", "parameters": {"properties": {}}}
        self.shows_tools = self._shows([user], [{"type": "function", "function": function}])
        self.shows_system = self._shows([{"role": "system", "content": _PROBE}, user])
        shown_with_content = self._shows([user, _calling(_PROBE, "")])
        # DeepSeek's show a message's calls only when it has no content at all.
        self.wants_null_content = not shown_with_content and self._shows(
            [user, _calling(_PROBE, None)]
        )
        self.shows_calls = shown_with_content or self.wants_null_content
        result = {"role": "tool", "content": _PROBE, "tool_call_id": _PROBE_ID}
        self.shows_results = self._shows([user, _calling("f", ""), result])

    def _shows(self, messages: list[Any], tools: list[Any] | None = None) -> bool:
        try:
            return _PROBE in self.render({"messages": messages, "tools": tools})
        except BadRequestError:
            return False


def _calling(name: str, content: str | None) -> dict[str, Any]:
    function = {"name": name, "arguments": CallArguments()}
    call = {"id": _PROBE_ID, "type": "function", "function": function}
    return {"role": "assistant", "content": content, "tool_calls": [call]}
