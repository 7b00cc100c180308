from benchmarks.reports.score import main

main()
