FROM python:3.11-bookworm

ARG DEBIAN_FRONTEND=noninteractive
ENV TZ=Etc/UTC

RUN pip install --no-cache-dir "setuptools<70" wheel pytest==8.4.1 pytest-json-ctrf==0.3.5 chardet
RUN mkdir -p /logs/verifier /testbed
WORKDIR /testbed
