"""What libraries' functions and keywords do with a value, going by their names. Any other leaves a number true."""

import re

SHOWS = re.compile(
    r"(.*\.)?(p?print|debug|info|warn(ing)?|error|exception|critical|set_description|(stdout|stderr|tqdm)\.write)"
)
SEEDS = re.compile(r"(?i)seed|random_?state|rng|^random$|pcg64|philox|mt19937|sfc64")
TAKES_PATH = re.compile(
    r"(.*\.)?(path\.join|osp\.join|joinpath|\w*Path|makedirs|mkdir|chdir|open|mk[ds]temp|\w*(FileHandler|Writer|writer))"
)
NAMES_PATH = re.compile(r"(?i)(dir|directory|folder|path|file|filename)$")
REACHES_OUT = re.compile(
    r"(?i)hmac|jwt|(^|[._])sign(ature)?($|_)|requests|httpx|urlopen|\.request$|\.post$|headers|auth|sharedmemory"
)
STRICT_ABOUT_CLASSES = re.compile(r"(?i)yaml|toml|omegaconf|save")
NAMES_SECRET = re.compile(r"(?i)token|secret|passw|key$|nonce|salt")
SPELLS = re.compile(r"str|repr|format|strftime|isoformat|ctime|asctime|hex|hexdigest|join|dumps|.*encode|decode")
SCRAMBLES = re.compile(r"hash|md5|sha\d+|blake2.|crc32|adler32|from_bytes|unpack|frombuffer|modf")
CONVERTS = re.compile(
    r"u?int\d*|float\d*|round|floor|ceil|trunc|abs|min|max|localtime|gmtime|mktime|(utc)?fromtimestamp"
    r"|tensor|array|Timestamp|UUID"
)
PARSES = ("int", "float", "strptime", "fromisoformat")
PASSES_ON = ("field", "copy", "deepcopy", "list", "tuple", "loop", "loop_while")
HAVE_DEFAULTS = ("get", "getattr", "getenv", "pop")
COLLECTS = ("append", "appendleft", "add", "insert", "extend", "put")
LOOKS_LIKE_PATH = re.compile(r"\S*[/\\]\S*|\S*\.[A-Za-z]\w{0,11}")
LIVE_ADDRESS = re.compile(r"(https?|tcp|file|grpc|wss?)://|/proc\b")
