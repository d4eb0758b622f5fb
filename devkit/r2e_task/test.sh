#!/bin/bash
set -uo pipefail
mkdir -p /logs/verifier

pip install --quiet pytest==8.4.1 pytest-json-ctrf==0.3.5 chardet 2>/dev/null || true

mkdir -p /testbed/r2e_tests
cp -R /tests/r2e_tests/. /testbed/r2e_tests/
cd /testbed || exit
python -m pytest -rA --tb=short -p no:cacheprovider @OPTIONS@ r2e_tests >/logs/test_output.log 2>&1
tail -n 100 /logs/test_output.log

if python /tests/test_state.py; then
    echo 1 >/logs/verifier/reward.txt
else
    echo 0 >/logs/verifier/reward.txt
fi
