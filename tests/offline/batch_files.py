"""These helpers write the input of `run-batch`, and read its output."""

import json


def request_line(custom_id, **body):
    """Return one line of input. Its route is the one that its fields belong to."""
    if "messages" in body:
        url = "/v1/chat/completions"
    elif "input" in body:
        url = "/v1/responses"
    else:
        url = "/v1/completions"
        body = {"prompt": f"prompt of {custom_id}"} | body
    fields = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(fields, ensure_ascii=False)


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), errors="backslashreplace")
    return path


def read_results(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def replies_by_custom_id(path):
    """Return the body of each result, and check that none has failed or is repeated."""
    replies = {}
    for result in read_results(path):
        assert result["error"] is None
        assert result["response"]["status_code"] == 200
        assert result["custom_id"] not in replies
        replies[result["custom_id"]] = result["response"]["body"]
    return replies
