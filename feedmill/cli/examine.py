"""`feedmill inspect` and `feedmill verify`."""

from feedmill import api
from feedmill.cli.options import Parser, whole_number
from feedmill.cli.terminal import print_result
from feedmill.core.errors import ExitStatus


def _make_parser(command: str, description: str) -> Parser:
    parser = Parser(command, description)
    parser.add_argument("path", help="an output's prefix or folder, a manifest, a data file, or a pattern")
    parser.add_argument("--tokenizer", help="decode with this tokenizer (default: the one that the manifest names)")
    return parser


def verify(words: list[str]) -> ExitStatus:
    parser = _make_parser("verify", "Check files by the rules of their format, and against their manifest.")
    parser.add_argument("--against", metavar="OLD", help="also compare with this output, and show the first difference")
    given = parser.parse_args(words)
    return print_result(api.verify(given.path, against=given.against, tokenizer=given.tokenizer), given.json)


def inspect(words: list[str]) -> ExitStatus:
    parser = _make_parser("inspect", "Show the counts and first samples of an output, or the tables of a checkpoint.")
    parser.add_argument("--samples", type=whole_number, default=3, metavar="N", help="how many to show (default: 3)")
    given = parser.parse_args(words)
    return print_result(api.inspect(given.path, samples=given.samples, tokenizer=given.tokenizer), given.json)
