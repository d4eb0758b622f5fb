pip install --no-build-isolation -e . 2>/dev/null \
    || pip install -e . 2>/dev/null \
    || pip install --no-build-isolation . 2>/dev/null \
    || pip install . 2>/dev/null || true
pip install pytest==8.4.1 pytest-json-ctrf==0.3.5 chardet
