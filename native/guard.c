/* A handler of SIGBUS that ends a guarded loop, and passes every other SIGBUS on. */
#define _XOPEN_SOURCE 700
#include <setjmp.h>
#include <signal.h>

#include "guard.h"

/* Where this thread's guarded loop ends, while it runs one. */
static _Thread_local sigjmp_buf *volatile escape;

/* The action that the handler replaced. */
static struct sigaction previous;

/* The previous handler may have had ours before it, and hand the signal back. Or it may have been
 * switched off since, and do nothing, so that the same fault comes again. These tell both. */
static _Thread_local volatile bool passing_on;
static _Thread_local void *volatile last_address;

static void on_bus_error(int number, siginfo_t *info, void *context) {
    bool is_fault = info->si_code > 0; /* Otherwise someone sent the signal. */
    if (is_fault && escape) siglongjmp(*escape, 1);
    if (!is_fault && previous.sa_handler == SIG_IGN) return;

    bool has_handler = previous.sa_handler != SIG_DFL && previous.sa_handler != SIG_IGN;
    if (!has_handler || passing_on || (is_fault && info->si_addr == last_address)) {
        signal(number, SIG_DFL);
        raise(number);
        return;
    }
    if (is_fault) last_address = info->si_addr;
    passing_on = true;
    if (previous.sa_flags & SA_SIGINFO) {
        previous.sa_sigaction(number, info, context);
    } else {
        previous.sa_handler(number);
    }
    passing_on = false;
}

/* Each call checks, because faulthandler and torch install handlers of their own at any time.
 * Threads that race here store the same action. */
static void install_handler(void) {
    struct sigaction current;
    sigaction(SIGBUS, NULL, &current);
    if (current.sa_sigaction == on_bus_error) return;
    previous = current;
    /* With SA_NODEFER the signal is not blocked, so a jump need not restore the mask. */
    struct sigaction ours = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_NODEFER};
    sigemptyset(&ours.sa_mask);
    sigaction(SIGBUS, &ours, NULL);
}

Status guarded(Status (*loop)(const Buffer *), const Buffer *buffers) {
    sigjmp_buf here;
    install_handler();
    if (sigsetjmp(here, 0)) {
        escape = NULL;
        return UNREAD;
    }
    escape = &here;
    Status status = loop(buffers);
    escape = NULL;
    return status;
}
