"""Every cap on what a peer, a trainer or a file can make us hold, with its reason."""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

# Part of the formats: a block fits a CPU's last-level cache, and a repair costs no more than this.
BLOCK_BYTES = 4 * MIB
# A stored block, its checksum, and a length for each of at most 8 byte planes.
MAX_SEGMENT_BYTES = BLOCK_BYTES + 64

# The largest public mixture-of-experts checkpoints have about 140,000 tensors and 2 TB.
MAX_TENSORS = 1 << 18
MAX_BLOCKS = 1 << 20
MAX_TENSOR_NAME = 1024
MAX_MODULES = 1024  # layers, or experts in one, that a config may call for; public models have up to 512
MAX_DIMENSIONS = 16
MAX_LAYOUT_BYTES = 64 * MIB
MAX_TABLE_BYTES = 49 * MAX_BLOCKS  # a hash for each block, and a length or a key

# Config and tokenizer together, unpacked. Large vocabularies come to about 40 MB.
MAX_FILES_BYTES = 128 * MIB

# Below 8 KiB the hashes and requests outweigh the data; above 1 MiB a chunk is forwarded too late.
MIN_CHUNK_BYTES = 8 * KIB
MAX_CHUNK_BYTES = MIB
SLOW_RATE = 250_000  # bytes a second; an uplink below 2 Mbit/s gains from the smallest
# Keeps a manifest well below the DHT's 4 MiB. A version with a larger patch travels as blocks.
MAX_CHUNKS = 1 << 14
MAX_MANIFEST_BYTES = 32 * MAX_CHUNKS + 4 * KIB

# Versions for which a node keeps manifests and patches. A peer further behind fetches blocks.
HISTORY = 256

# Changes that wait for an engine, in models and in versions. One that is further behind reloads in full.
# The first is four steps that change 1% of bf16 weights. Each version holds a file descriptor.
BACKLOG_MODELS, MAX_BACKLOG_VERSIONS = 0.125, 64

# Layouts, tables and files of earlier versions. Usually they share all but tables.
MAX_OLD_BLOB_BYTES = 256 * MIB

MAX_NAME = 64
MAX_ABOUT = 500  # characters; it travels with every version
MAX_ADDRESS = 320  # a host name of 253 characters and a peer id
MAX_ADDRESSES = 16
MAX_INVITE_CHARS = 16 * KIB
MAX_URL = 1024  # of a mirror

# An object in a mirror. Larger ones would cost less in requests, and more in waiting and in repairs.
PART_BYTES = 4 * MIB
MAX_PART_BYTES = PART_BYTES + MAX_SEGMENT_BYTES + KIB  # a snapshot's parts end with a whole block
MAX_HEAD_BYTES = MAX_MANIFEST_BYTES + MIB  # the rest names 50 bytes of each config that a version needs
MIRROR_MODELS, MAX_SNAPSHOTS = 4, 64  # that a mirror keeps
MAX_MIRRORED_VERSIONS = 1 << 17  # that it may list; those snapshots are usually 250 apart at most
MIRROR_BYTES, MAX_MIRROR_REQUESTS = 8 * PART_BYTES, 1024  # of blocks or chunks, on their way from it
MAX_PAST_VERSIONS = 4096  # in a trainer's home; each is an open file during an export

MAX_HELLO_BYTES = 8 * KIB  # all that is read from a peer before it has proved the secret
MAX_HANDSHAKES = 64
MAX_FRAME_BYTES = MAX_MANIFEST_BYTES + 4 * KIB  # the largest message is an announcement
MAX_PIECE_BYTES = 256 * KIB
MAX_UNSENT_BYTES = 32 * MIB  # several upload windows; more means that the peer does not read
MAX_RECORD_REQUESTS, MAX_CHUNK_REQUESTS, MAX_BLOCK_REQUESTS = 16, 32, 16  # open with one neighbour
MAX_REQUESTS = MAX_RECORD_REQUESTS + MAX_CHUNK_REQUESTS + MAX_BLOCK_REQUESTS
MAX_BLOCK_UPLOADS = 2  # of those, blocks that are packed and waiting in memory
MAX_ACKS = 2048  # in one message; the largest window holds fewer pieces
# Messages a second from one peer, and how many may come at once. A gigabit of pieces is 500 a second.
MAX_MESSAGE_RATE, MAX_MESSAGE_BURST = 2000, 10_000
MAX_HOPS = 4  # a seed this far from any weights says that it has none, which ends a count to infinity
# Searches for a neighbour that one peer may pass to this node: in a second, and at once.
MAX_SEEK_RATE, MAX_SEEK_BURST = 2, 32
MAX_SEEK_STEPS = 8  # peers that one search visits
MAX_MEETINGS = 8  # introductions that a node acts on at a time
# An introduction may name a bystander's address. This many dials to a host may go unanswered in this time.
MAX_UNANSWERED_DIALS, UNANSWERED_SECONDS = 2, 120.0
MAX_LOCAL_ADDRESSES = 4  # of an introduced peer, that are dialled
MAX_GUESTS, GUEST_SECONDS = 8, 30.0  # newcomers that a full node takes in, only to introduce them
MAX_KNOWN_PEERS = 2500  # a keeper may hold the records of all, which come to 4 MB at most

MAX_DHT_VALUE_BYTES = MAX_MANIFEST_BYTES + KIB
MAX_DHT_PEER_BYTES = KIB + 512  # a name, a report, two signatures, and 12 numeric addresses or more
MAX_DHT_PAGE = 32  # records in one reply: usually 19 kB, which takes 0.15 s at 1 Mbit/s
MAX_DHT_JOURNAL_BYTES = 8 * KIB  # 64 entries of eight numbers
MAX_ACCOUNTED, MAX_DHT_ACCOUNT_BYTES = 2048, 256 * KIB  # volunteers whose totals monitors get
MAX_FOREIGN_DHT_BYTES = MAX_KNOWN_PEERS * MAX_DHT_PEER_BYTES  # kept for other swarms that share the DHT
MAX_DHT_TTL = 3600.0  # a record without an end would lock its key's owner out

MAX_HTTP_BODY_BYTES = 8 * MIB  # a million token ids
MAX_HTTP_HELD_BYTES = 256 * MIB  # the bodies of all requests that are open
MAX_HTTP_CLIENTS, MAX_PAGE_CLIENTS = 8192, 128  # of an API, and of metrics or the page
MAX_BODY_ITEMS = 1 << 19  # its lists, objects and strings; the longest chat may have 50 to a message
MAX_FIELDS = 256  # of one object in a request
MAX_REQUEST_ROLLOUTS = 100_000  # of one `generate` or `submit`
MAX_TOKENIZED = 1 << 18  # tokens that /tokenize gives, unless the model's context is longer
TEMPLATE_SECONDS, TEMPLATE_BYTES = 3.0, 256 * MIB  # of processor time and of memory, for a chat
MAX_RENDERED_CHARS = 2 * MAX_HTTP_BODY_BYTES  # the largest chat, and what a template puts around it
MAX_TEXT_GROWTH = 256  # in a tokenizer's pipeline, at worst; Unicode's widest form, as bytes, makes 72
MAX_ADDED_CHARS = 16 * MIB  # of its added tokens, so grown; 65,000 of them come to a third of that
MAX_TOKEN_CHARS = 8 * KIB  # that one token decodes to; public vocabularies have runs of up to 1,024 spaces
TOKENIZER_MEMORY_FACTOR = 20  # times the size of its files, while it loads
MAX_CONFIG_BYTES = 64 * KIB  # of a file of options
MAX_ROWS = 128  # rollouts in one batch or HTTP request; each has its own attention cache
MAX_WAITING_GENERATIONS = 1024  # on a volunteer: eight for each place of its engine
MAX_WAITING_REQUESTS = 4096  # on the trainer's API; as single rows, they fill 32 volunteers' batches
MAX_PATH_CHARS = 4096  # of a checkpoint that a request names; Linux takes no longer one
MAX_DESK_REQUESTS = 16_384  # of verl's at once; each takes a stack in Ray, and further ones wait their turn
MAX_STOPS, MAX_STOP_CHARS, MAX_END_TOKENS, MAX_TOP_LOGPROBS = 16, 256, 64, 20  # OpenAI allows 4 stops and 20
MAX_LOGIT_BIAS, MAX_SALT_CHARS = 1024, 1024  # as vLLM
MAX_PROMPT_LOGPROBS = 1 << 17  # of one prompt: its tokens, and their alternatives
MAX_MESSAGES, MAX_TOOLS = 10_000, 1024  # of a chat
MAX_ABILITIES = 64  # that a volunteer may declare
EPISODES = 1 << 16  # finished rollouts whose volunteer is remembered, for the next turn

MAX_VOLUNTEERS = 2048  # channels that a node answers or passes on; each is a connection and an open file
MAX_RELAYED_FOR_ONE = 4  # a volunteer needs one, and another while the last is found to be dead
# One record on a rollout channel. It crosses the slowest allowed link in 3 s, which is not yet silence.
MAX_LINE_RECORD_BYTES = 32 * KIB
MAX_TASK_TOKENS = 1 << 21  # of a task's distinct prompts, with what they have drawn: 128 rows of 16,384
MAX_CONTEXT = 1 << 30  # tokens that a volunteer may say it has room for; beyond any model's context
MAX_TASK_BYTES = 13 * MIB  # those tokens, and each row's stop strings and biases
MAX_OPEN_ROWS = 4 * MAX_ROWS  # on a volunteer; the trainer sends its places and a quarter more
MAX_REPORT_SECONDS = 10.0  # that the trainer may ask a volunteer to keep tokens back
MAX_RESULT_TOKENS = 4096  # a volunteer sends what it has at this many
MAX_RESULT_BYTES = 3 * MIB  # those, each with 20 alternatives, their experts, and one prompt's scores
MAX_SENT_EXPERTS_BYTES = 256 * KIB  # in one message; a long prompt's experts take many
MAX_POSITION_EXPERTS = 1 << 13  # over all layers; public models have up to 750
MAX_EXPERTS_BYTES = 256 * MIB  # of one rollout: 700,000 tokens of Qwen3-30B-A3B
MAX_REASON = 400
MAX_WAITING_EVENTS = 1 << 16  # for a node's `on_event`; beyond that, the next version waits for it
MAX_MEMBERS = 50_000  # in a trainer's roster; beyond that, those that have given least are dropped
RECALLED_ROLLOUTS = 1 << 18  # the latest, that a ban can name
RECALLED_VERSIONS = 1 << 18  # that a rollout can outlast; the trainer keeps 200 bytes of each
AUDITED_VERSIONS = 128  # before the newest; each is an open file, and slows the reading of those before it


def history_bytes(model_bytes: int) -> int:
    """Of earlier versions, in a trainer's memory: two steps that change 1% each. The rest go to disk."""
    return max(model_bytes // 16, 32 * MIB)
