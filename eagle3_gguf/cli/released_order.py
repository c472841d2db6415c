"""The order in which release 0.1.0's command functions take positional arguments from Python callers.

`--help` lists the flags in the same order. This table never changes: any other flag is keyword-only, and is
listed after these.
"""

RELEASED_ORDER = {
    "bench": """
        prompts peer max_tokens model draft ctx_size threads n_gpu_layers no_draft chain stock_kernels
        chat_template_file as_json no_lookup no_tree draft_window temperature tune_peer ablate plot peer_draft
        memory
    """,
    "chat": """
        model draft ctx_size threads n_gpu_layers no_draft chain no_lookup no_tree draft_window stock_kernels
        chat_template_file temperature top_k top_p min_p repeat_penalty seed stop max_tokens system
    """,
    "check": """
        model draft prompts ctx_size threads n_gpu_layers no_draft chain no_lookup no_tree draft_window
        stock_kernels chat_template_file as_json
    """,
    "doctor": "model draft ctx_size n_gpu_layers no_draft parallel as_json",
    "generate": """
        prompt file model draft ctx_size threads n_gpu_layers no_draft chain stock_kernels chat_template_file
        temperature top_k top_p min_p repeat_penalty seed stop max_tokens system raw as_json no_lookup no_tree
        draft_window show_drafts
    """,
    "serve": """
        model draft hub_model hub_draft alias host port api_key api_key_file cors_origins allow_host parallel
        max_queue logical_batch physical_batch ctx_size threads n_gpu_layers no_draft spec_type chain
        no_lookup no_tree draft_window stock_kernels chat_template_file chat_template_kwargs reasoning
        reasoning_format temperature top_k top_p min_p typical_p mirostat mirostat_ent mirostat_lr
        repeat_penalty presence_penalty frequency_penalty repeat_last_n seed stop max_tokens
    """,
    "train": """
        model prompts output init collect_minutes disk_gb fit_minutes epochs data ctx_size max_tokens width
        vocabulary outtype seed threads n_gpu_layers device
    """,
}
