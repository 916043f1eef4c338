# For GitHub Actions: save it as .github/workflows/model-gate.yml. mysteryshop's docs/model.md has the layout.
name: Model gate
on: pull_request
permissions:
  contents: read

jobs:
  scan:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install gate/mysteryshop-*.whl
      - run: sh gate/gate.sh models/* --task gate/task.toml --report scan.html
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: scan-report
          path: scan.html
