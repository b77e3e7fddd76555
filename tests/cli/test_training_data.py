import pytest

from longreach_cli.errors import CommandError
from longreach_cli.training_data import read_training_tokens
from longreach_server.text.tokenizer import Tokenizer
from support.models import BOS, END_OF_TURN


def test_json_lines_become_documents_and_special_tokens_in_them_stay_text(tiny, tmp_path):
    path, tokenizer = tmp_path / "data.JSONL", Tokenizer(tiny)
    path.write_bytes('\ufeff{"text": "the <|end|>\u2028"}\r\n\r\n{"id": 2, "text": "river"}\r\n'.encode())
    assert [token for token in read_training_tokens(path, tokenizer) if token < 3] == [BOS, END_OF_TURN, BOS]
    for line in ('{"text": 1}', "[]", '{"body": "a"}', "{", '{"text": "\\ud800"}'):
        path.write_text('{"text": "a"}\n' + line)
        with pytest.raises(CommandError, match="Line 2 of"):
            read_training_tokens(path, tokenizer)
