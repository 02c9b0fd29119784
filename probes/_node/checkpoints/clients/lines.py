"""Reads a client's command line: what it reads, writes and removes, and with which login."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase

_VERBS = {
    "copy": "cp copy copyto copyurl pipe rcat put od compose",
    "sync": "sync rsync mirror",
    "move": "mv move moveto",
    "remove": "rm deletefile",
    "empty": "rb delete purge",
    "batch": "run",
}
_KINDS = {verb: kind for kind, verbs in _VERBS.items() for verb in verbs.split()}
_LOGIN = re.compile(
    "--(endpoint-url|profile|region|ca-bundle|credentials-file|config|config-dir|account|project"
    "|billing-project|impersonate-service-account|configuration|access-token-file|password-command"
    "|ca-cert|client-cert|client-key)"
)
_LOGIN_FLAGS = re.compile(
    "--(no-verify-ssl|no-sign-request|use-list-objects-v1|insecure|no-check-certificate)"
)
_ENCRYPTION = ("--sse", "--sse-kms-key-id")
_FILTERS = ("--exclude", "--include")
_WITH_VALUE = (*_ENCRYPTION, *_FILTERS, "--bucket", "--key", "--body", "--filter")
_SHORT_LOGIN = {"gsutil": ("-o", "-i", "-u"), "mc": ("-C",)}  # Before the verb.
_OF_A_BACKEND = re.compile(r"--(s3|gcs|azureblob|b2|swift|oos)-")  # rclone's.
_HARMLESS = {"--dryrun", "--dry-run", "--fake", "--no-clobber", "--ignore-existing", "--help"}
_DELETING = {"--delete", "--remove", "--delete-unmatched-destination-objects"}
_S3API = {"put-object": "cp", "copy-object": "cp", "delete-object": "rm"}


class Line:
    def __init__(self, tool: str, words: list[str]) -> None:
        self.verb = ""
        self.operands: list[str] = []
        self.maybe_values: set[int] = set()  # Those operands that follow an unknown option.
        self.login: list[str] = []
        self.encryption: list[str] = []
        self._flags: set[str] = set()
        self._values: list[tuple[str, str]] = []
        self._tool = tool
        self._read(list(words))
        if tool == "aws" and self.verb in _S3API:
            values = dict(self._values)
            self.operands = ["-", f"s3://{values.get('--bucket')}/{values.get('--key')}"]
            self.verb, self.maybe_values = _S3API[self.verb], set()
        self.kind = _KINDS.get(self.verb, "")
        is_dry = "-n" in self._flags and tool != "mc"  # Or it overwrites nothing.
        is_plain_rb = self.verb == "rb" and not self._flags & {"--force", "-f"}
        if is_dry or is_plain_rb or self._flags & _HARMLESS:
            self.kind = ""
        is_mirror = tool == "rclone" or (tool == "gsutil" and "-d" in self._flags)
        self.deletes_the_rest = self.kind == "sync" and (is_mirror or bool(self._flags & _DELETING))
        is_by_flag = bool(self._flags & {"--recursive", "-r", "-R"})
        self.is_recursive = is_by_flag or self.kind in ("sync", "empty") or tool == "rclone"

    def _read(self, words: list[str]) -> None:
        after_option = False
        while words:
            word = words.pop(0)
            if word == "-" or not word.startswith("-"):
                if self.verb:
                    self.maybe_values |= {len(self.operands)} if after_option else set()
                    self.operands.append(word)
                elif word in _KINDS or word in _S3API:
                    self.verb = word
                after_option = False
                continue
            name, has_value, value = word.partition("=")
            is_login = bool(_LOGIN.fullmatch(name) or _OF_A_BACKEND.match(name))
            is_login |= not self.verb and name in _SHORT_LOGIN.get(self._tool, ())
            takes_one = is_login or name in _WITH_VALUE
            if _OF_A_BACKEND.match(name) and words:
                takes_one = not _is_backend_flag(name)
            given = [word]
            if takes_one and not has_value and words:
                given.append(value := words.pop(0))
            self.login += given if is_login or _LOGIN_FLAGS.fullmatch(name) else []
            self.encryption += given if name in _ENCRYPTION else []
            self._values.append((name, value))
            if not takes_one and value != "false":
                is_bundle = not name.startswith("--") and self._tool != "s5cmd"
                self._flags |= {f"-{letter}" for letter in name[1:]} if is_bundle else {name}
            after_option = not takes_one and not has_value

    def includes(self, name: str) -> bool:
        """Other clients' filters have other rules, so all counts as included."""
        filters = [each for each in self._values if each[0] in _FILTERS and self._tool == "aws"]
        matching = [option for option, pattern in filters if fnmatchcase(name, pattern)]
        return not matching or matching[-1] == "--include"


def _is_backend_flag(name: str) -> bool:
    words = "-no- -use- -disable- -force- -auth -anonymous -only -pays -leave- -versions -encode"
    return any(word in name for word in words.split()) and not name.endswith("-url")
