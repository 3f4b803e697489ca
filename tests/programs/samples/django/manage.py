"""A Django project in one file. Its cache is in memory, and its database is SQLite."""

from django.conf import settings
from django.core.cache import cache
from django.core.management import execute_from_command_line
from django.db import connection
from django.http import HttpResponse
from django.urls import path

settings.configure(
    DEBUG=True,
    SECRET_KEY="not a secret",
    ROOT_URLCONF=__name__,
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite3"}},
)


def visit(request):
    cache.add("visits", 0, timeout=None)
    with connection.cursor() as cursor:
        cursor.execute(f"CREATE TABLE visit_{cache.incr('visits')} (n)")
    return HttpResponse(cache.get("visits"))


urlpatterns = [path("", visit)]
execute_from_command_line()
