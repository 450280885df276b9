# Copy this to .github/workflows, and change the names of the files.
name: Audit the model
on: [pull_request]
permissions:
  contents: read
jobs:
  audit:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        # The path of your clone of leantensor, such as a submodule.
        run: pip install "./third_party/leantensor[onnxruntime]"
      - name: Audit
        run: >
          leantensor audit model_int8.onnx --original model.onnx --inputs samples/ --deep 2
          --min-agreement 0.98 --accept accepted.json --strict --time-limit 1200
          --json audit.json --html audit.html --junit audit.xml --markdown audit.md
      - name: Show the summary
        if: always()
        run: cat audit.md >> "$GITHUB_STEP_SUMMARY"
      - name: Keep the reports
        if: always()
        uses: actions/upload-artifact@v4
        with:
          name: audit
          path: |
            audit.json
            audit.html
            audit.xml
