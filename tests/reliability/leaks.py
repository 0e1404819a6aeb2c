"""Everywhere that a credential could be left."""

import traceback

KEY = "sk-ant-api03-Zq7/fake+Key-0123456789abcdefXYZ"


def as_error_trackers_see(error):
    """Each exception of the chain, suppressed ones too, with the variables of our frames."""
    seen, parts = set(), []
    waiting = [error]
    while waiting:
        if (each := waiting.pop()) is None or id(each) in seen:
            continue
        seen.add(id(each))
        waiting += [each.__cause__, each.__context__]
        parts += [str(each), repr(each), repr(vars(each))]
        for frame, _ in traceback.walk_tb(each.__traceback__):
            if "tests" not in frame.f_code.co_filename.split("/")[-3:]:
                where = f"{frame.f_code.co_filename} {frame.f_code.co_name}"
                parts += [f"{where} {k}={_shown(v)}" for k, v in frame.f_locals.items()]
    return parts


def _shown(value):
    try:
        return repr(value)
    except AttributeError:  # An object whose constructor raised.
        return ""


def holding(secret, texts):
    """The texts in which the secret's middle shows, whatever was done to its punctuation."""
    return [text[:300] for text in texts if secret[-19:-3] in text]


def files_under(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [f"{path.name} {path.read_bytes().decode('latin-1')}" for path in files]


def on_the_wire(endpoint):
    requests = endpoint.requests + endpoint.other_requests
    return [f"{each.path} {each.headers} {each.data!r}" for each in requests]
