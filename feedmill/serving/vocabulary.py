"""The names that vLLM, SGLang and MindIE give their events."""

ARRIVAL = "httpReq"
NAMING_A_REQUEST = (ARRIVAL, "tokenize")
"""These carry the id that the client sees."""
DETOKENIZING = ("detokenize", "decode")
SENDING, TOKEN_STEP = "sendResponse", "outputSync"
RESPONSE, ENDED_IN_PREFILL = "httpRes", "PrefillEnd"
"""SGLang writes a response for every chunk, with the attribute `stream`. The others write one, at the end."""
FINISHING = (RESPONSE, "DecodeEnd")
WAITING_QUEUES = ("waiting", "prefillbootstrap", "decodeprealloc")

MINDIE_SCHEDULING, VLLM_SCHEDULING = SCHEDULING = ("BatchSchedule", "batchFrameworkProcessing")
EXECUTING = ("modelExec", "Execute", "modelRunnerExec", "specDecoding")
FORWARD = "forward"

KV_DOMAINS = ("KVCache", "Schedule.KVCache")
DOMAINS_WITHOUT_REQUESTS = ("KVCache", "PullKVCache")
CACHE_HIT = "CacheHitRate"

BATCH_TYPES = {0: "Prefill", 1: "Decode", 2: "Extend", 3: "Mixed", 5: "Dummy"}
