name: Review
on: pull_request
permissions:
  contents: read
  pull-requests: write
jobs:
  review:
    # A fork's pull request gets no secrets.
    if: github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      - name: Install redea
        env:
          SOURCE: ${{ vars.REDEA_SOURCE }} # its git URL, such as git+https://…
        run: pipx install "$SOURCE"
      - name: Review the change
        env:
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
          BASE: ${{ github.event.pull_request.base.sha }}
        run: |
          git diff "$BASE...HEAD" |
            redea -p "Review this change. List its faults, the worst first." \
              --mode read-only --max-cost 2 --output-format json > "$RUNNER_TEMP/review.json"
      - name: Post it
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
        run: jq -r .result "$RUNNER_TEMP/review.json" | gh pr comment "$NUMBER" --body-file -
