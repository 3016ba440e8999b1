"""Every fuzzer, with how many cases its quick and its slow test run."""

from tests.fuzz import frames, libraries, models, records, strings

FUZZERS = {
    fuzzer.__name__: (fuzzer, quick, slow)
    for fuzzer, quick, slow in (
        (strings.targets, 1000, 5000),
        (strings.devices, 300, 1000),
        (records.records, 80, 300),
        (records.records_tasks, 8, 40),
        (records.records_compile, 0, 4),
        (records.records_report, 0, 4),
        (records.records_pages, 50, 200),
        (records.tvm_logs, 200, 1000),
        (models.models, 500, 1500),
        (models.compiled_models, 0, 40),
        (models.model_bytes, 500, 2000),
        (models.large_tensors, 300, 1500),
        (models.conformance_models, 0, 500),
        (models.quantised_models, 0, 60),
        (libraries.library_bytes, 200, 500),
        (libraries.descriptions, 100, 300),
        (libraries.weights_files, 300, 1000),
        (libraries.calibration_files, 100, 300),
        (frames.agent_requests, 100, 200),
        (frames.sanitized_agent_requests, 0, 150),
        (frames.agent_answers, 60, 200),
    )
}
