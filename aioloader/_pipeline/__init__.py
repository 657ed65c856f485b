"""The four stages (plan, fetch, build, deliver), their queues, the iterator and statistics."""
