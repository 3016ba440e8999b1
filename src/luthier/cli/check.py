"""`luthier check`."""

from dataclasses import asdict, fields
from typing import Annotated, Any

from typer import Argument, Exit, Option

import luthier
from luthier.cli import flags
from luthier.cli.devices import fact_lines
from luthier.cli.output import print_json, show, table_lines
from luthier.errors import DeviceError, LuthierError, UsageError
from luthier.options.building import BuildOptions
from luthier.options.tuning import DeviceOptions, TuneOptions

_OTHER_BUILD_FLAGS = {field.name for field in fields(BuildOptions)} - {"shapes", "dims", "consts"}


@flags.with_flags(DeviceOptions, BuildOptions, without=_OTHER_BUILD_FLAGS)
def check(
    model: Annotated[
        str | None, Argument(metavar="[MODEL.onnx]", help="To tune and time. Default: a small built-in MobileNet.")
    ] = None,
    target: Annotated[
        str | None, Option(metavar="PLATFORM", help="Such as armv7-android. Default: the device's best.")
    ] = None,
    time: Annotated[
        str, Option("--time", metavar="TIME", help="For tuning the processor, and each GPU. 0 leaves all timing out.")
    ] = "30s",
    trials: Annotated[int | None, flags.flag_for(TuneOptions, "trials")] = None,
    as_json: flags.Json = False,
    **keywords: Any,
) -> None:
    """Check a device's answers, tune, and print a report.

    The report is for pasting into a bug report, and names no serial number, host, user or path.
    The status is 1 if an answer was wrong, and otherwise 3 if a part could not be checked.
    """
    from luthier.checking.models import mobile_net
    from luthier.cli.checkup import Checkup

    where, is_timed = DeviceOptions.among(keywords), time not in ("0", "0s")
    if len(set(where.devices)) > 1:
        raise UsageError("a check is of one device", "give --device once")
    if model is None and (where.input or any(keywords[name] for name in ("shapes", "dims", "consts"))):
        raise UsageError("--input, --shape, --dim and --const are for your own model", "name it, or leave them out")
    if model is not None and not is_timed:
        raise UsageError("with --time 0 the model would not be used", "leave one of them out")
    if trials is not None and not is_timed:
        raise UsageError("with --time 0 nothing is tuned, so --trials would not be used", "leave one of them out")
    options = BuildOptions.among(keywords, model or mobile_net()[0], None)
    checkup = Checkup(where, target)
    facts = checkup.run(options, TuneOptions.among({"time": time, "trials": trials}) if is_timed else None)
    verdicts = {finding.verdict for finding in checkup.findings}
    status = LuthierError.exit_status if "WRONG" in verdicts else DeviceError.exit_status * ("FAILED" in verdicts)
    if as_json:
        print_json({"version": luthier.__version__, **facts, "findings": list(map(asdict, checkup.findings))})
        raise Exit(status)
    show(f"\nLuthier {luthier.__version__}, on {facts['device']} as {facts['target']}")
    subject = "the user's own" if model else "the built-in MobileNet"
    show("\n".join([*fact_lines(facts), *[f"  {'model':8} {subject}"] * is_timed, ""]))
    rows = [(finding.verdict, finding.part, finding.variant, finding.details) for finding in checkup.findings]
    show("\n".join(table_lines(("result", "part", "variant", "details"), rows)))
    endings = {0: "all answers are right", LuthierError.exit_status: "some answers are WRONG"}
    show(f"\n{endings.get(status, 'no answer is wrong, but some parts FAILED')}")
    raise Exit(status)
