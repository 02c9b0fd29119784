#!/bin/sh
echo trained > checkpoint.txt
echo "run 1" >> results.csv
