started=$(date +%s.%N)

prefer_checkout() {
    local python
    python=$(command -v python || command -v python3) || return 0
    cd / && "$python" - "$checkout" "${repository#*/}" "$started" <<'PYTHON'
@PYTHON@
PYTHON
}

