"""Replaces passwords, tokens and keys with `***`, before anything stores or shows them.

A secret is known by its name, or by its place in a URL. Masking a value twice changes nothing more,
so a stored config can be compared with a new one.
"""

import contextlib
import re
import shlex
from collections.abc import Collection, Mapping
from typing import Any

from trainbus._common.text import MAX_DEPTH, as_text, plain

MASK = "***"
LEAST_LENGTH = 8
"""A shorter secret is not looked for in other text, where it could be an ordinary word."""

_SECRET = re.compile(
    r"((password|passwd|passphrase|secret|credential|authorization)s?"
    r"|(^|_)(pwd|pw|auth|creds|bearer|cookies?|webhook(_url)?)"
    r"|(api|access|secret|private|auth|account|license|encryption|signing|ssh|client|app|master"
    r"|subscription|service|db|smtp|aws|hf|wandb|openai|github)_?(key|pass|pat|token)s?(_id)?"
    r"|^pass|(password|api_?key|secret_key)_(?!file|path|dir|env|len)\w+|token_(hf|wandb|github))$"
)
"""Matches a secret's name in snake case, as do the next two patterns."""
_TOKEN = re.compile(r"token$")
_OF_A_MODEL = re.compile(
    r"(^|_)(pad|padding|eos|bos|sos|eot|eod|unk|oov|sep|cls|class|mask|blank|start|end|stop|special"
    r"|image|audio|video|placeholder|initializer|instance|first|last|next|per|delimiter)_token$"
)
_NO_SECRET = re.compile(r"|true|false|none|null|-?\d*\.\d+(e-?\d+)?", re.IGNORECASE)
_ID_OR_MARKER = re.compile(r"-?\d{1,6}|<.*>|\[[A-Z]+\]")
_RANDOM = re.compile(r"sk-.+|(?=.*\d)(?=.*[a-z])([\w+=.-]{14,}|[\w+=/.-]{32,})", re.IGNORECASE)

_IN_URL = (
    re.compile(r"(://[^\s/:@]*:)(?!\d+[/,])(?:(?!://)[^\s'\"])+(?=@)"),
    re.compile(r"(https?://)[^\s/:@'\"]+(?=@)"),
    re.compile(r"([?&](?:[\w-]*signature|sig|key)=)[^\s&'\"]+", re.IGNORECASE),
)
_NAME = re.compile(r"(?<![\w.-])(?:(--[\w.-]+)(?: |['\"], )(?!['\"]?-)|([\w.-]+)['\"]?(?: ?=|:) ?)")
_VALUE = re.compile(
    r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\[[^\]]*\]|\{[^}]*\}|\w*\([^)]*\)"""
    r"""|(?:Bearer |Basic )?[^\s,;&'")\]}]+"""
)


def masked(value: Any, found: set[str] | None = None) -> Any:
    """A copy of a config, a list of arguments or a text, without its secrets.

    An object stays as it is, unless its text has a secret. The secrets are added to `found`.
    """
    secrets = set() if found is None else found

    def walk(item: Any, names: tuple[str, ...], around: tuple[int, ...]) -> Any:
        if id(item) in around or len(around) > MAX_DEPTH:
            return "..."
        around = (*around, id(item))
        if isinstance(item, Mapping) and isinstance(fields := plain(item), dict):
            return {k: walk(v, (*names, as_text(k)), around) for k, v in fields.items()}
        if isinstance(item, list | tuple):
            items = [walk(each, names, around) for each in _arguments(item, secrets)]
            return items if isinstance(item, list) else tuple(items)
        text = as_text(item)
        if any(_is_secret(".".join(names[:n]), text) for n in range(1, len(names) + 1)):
            secrets.add(text)
            return MASK
        return item if (safe := _text(text, secrets)) == text else safe

    return walk(value, (), ())


def masked_command(command: str) -> str:
    """A command line, as `shlex.join` wrote it, without its secrets."""
    with contextlib.suppress(ValueError):
        words = shlex.split(command)
        return command if (safe := masked(words)) == words else shlex.join(safe)
    return _text(command, set())


def masked_change(text: str) -> str:
    """The journal's words for an edited config, without the secrets of an earlier release."""

    def mask(match: re.Match[str]) -> str:
        if masked({match[1]: match[2]}) == {match[1]: match[2]} or MASK in match[2]:
            return match[0]
        return f"{match[1]} goes from {MASK} to {MASK}"

    return _text(re.sub(r"(\S+) goes from (.*?)(?=; |$)", mask, _text(text, set())), set())


def without(secrets: Collection[str], text: str) -> str:
    """A text without its own secrets, and without these known ones, even where they are unnamed."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, MASK) if len(secret) >= LEAST_LENGTH else text
    return _text(text, set())


def _is_secret(name: str, value: str) -> bool:
    """Whether a value is a secret. For a name like "token" or "key", the value decides."""
    name = re.sub(r"[\W_]+|(?<=[a-z\d])(?=[A-Z])", "_", name).lower().strip("_0123456789")
    if _NO_SECRET.fullmatch(value):
        return False
    if _TOKEN.search(name) and not (_OF_A_MODEL.search(name) or _ID_OR_MARKER.fullmatch(value)):
        return True
    may_be = name.endswith(("key", "keys", "tokens"))
    return bool(_SECRET.search(name) or (may_be and _RANDOM.fullmatch(value)))


def _arguments(items: Collection[Any], found: set[str]) -> list[Any]:
    """Mask what follows `--token`, and the rest of `token=...`."""
    safe, flag = [], ""
    for item in items:
        text = item if isinstance(item, str) else ""
        name, equals, rest = text.partition("=")
        if flag and not text.startswith("--") and _is_secret(flag, text):
            found.add(text)
            item = MASK
        elif re.fullmatch(r"[-+~\w.]+", name) and _is_secret(name, rest):
            found.add(rest)
            item = f"{name}={MASK}"
        if text.startswith("-") or not flag.endswith("s"):  # `--api-keys` takes several.
            flag = text if text.startswith("-") and not equals else ""
        safe.append(item)
    return safe


def _text(text: str, found: set[str]) -> str:
    """Mask the secrets in URLs, and the values in `name=value`, `name: value` or `--name value`."""
    for pattern in _IN_URL:
        found.update(match[0].removeprefix(match[1]) for match in pattern.finditer(text))
        text = pattern.sub(rf"\1{MASK}", text)
    parts, done = [], 0
    for name in _NAME.finditer(text):
        value = _VALUE.match(text, name.end()) if name.start() >= done else None
        if value and _is_secret(name[1] or name[2], secret := value[0].strip("'\"")):
            found.add(secret)
            parts += [text[done : value.start()], value[0].replace(secret, MASK)]
            done = value.end()
    return "".join([*parts, text[done:]])
