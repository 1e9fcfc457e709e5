"""Run the benchmarks, and print each measure's median, range and ratio to its first line."""

import argparse

import backlogs
import batches
import blocking
import calls
import campaign
import chart
import growth
import integrations
import large_queue
import models
import quick_jobs
import real_work
import scaling
from results import Results

SECTIONS = {
    section.__name__: section
    for section in (
        real_work.real_work,
        *(calls.calls, calls.empty_call, calls.flask, calls.saturation, calls.overload),
        *(growth.growth, growth.footprint, growth.stream, growth.recovery, growth.start),
        blocking.blocking,
        *(integrations.integrations, integrations.cancelling),
        *(models.model, scaling.preload, scaling.autoscaling),
        *(batches.tasks, batches.long_tasks),
        *(quick_jobs.jobs, quick_jobs.idle, quick_jobs.spread),
        *(backlogs.backlogs, backlogs.others, backlogs.bulk, backlogs.named_queues),
        *(campaign.campaign, large_queue.large_queue),
    )
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"all, or some of: {', '.join(SECTIONS)}")
    parser.add_argument("--chart", metavar="PNG", help="draw the section `real_work` here")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    results, printed = Results(), 0
    for name in arguments.sections or SECTIONS:
        SECTIONS[name](results)
        printed = results.print_new(printed)
        if name == "real_work" and arguments.chart:
            chart.draw(results.samples, arguments.chart)


if __name__ == "__main__":
    main()
