"""What both engines and all operators share: rules, jobs, the table and array spaces."""
