/* The kernel's face in Python: see _kernel.pyi. A whole batch runs without the interpreter lock. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernel.h"

typedef struct {
    Py_buffer values, minus;
    Tensor tensor;
    int is_finite;
    Moments moments;
    Histograms histograms;
    double spread;
    uint8_t *shares;
} Job;

static int open_job(PyObject *task, Job *job) {
    Py_ssize_t units, examples;
    if (!PyArg_ParseTuple(task, "y*z*nn", &job->values, &job->minus, &units, &examples)) return 0;
    const Py_ssize_t count = job->values.len / (Py_ssize_t)sizeof(float);
    const int is_aligned = ((uintptr_t)job->values.buf | (uintptr_t)job->minus.buf) % 4 == 0;
    if (!count || !is_aligned || (job->minus.buf && job->minus.len != job->values.len) ||
        units < 0 || (units && (count % units || count / units > INT32_MAX)) || examples < 0 ||
        (examples && count % examples)) {
        PyErr_SetString(PyExc_ValueError, "the sizes of a tensor do not agree");
        return 0;
    }
    job->tensor = (Tensor){job->values.buf, job->minus.buf, count, units, examples};
    if (units && !(job->shares = PyMem_Malloc(3 * units))) return PyErr_NoMemory(), 0;
    return 1;
}

static void run_job(Job *job, const double *points, const double *spread_points, float *binned,
                    uint32_t *spare) {
    const Tensor *tensor = &job->tensor;
    job->is_finite = scan(tensor, points, &job->moments, binned, spare);
    if (!job->is_finite) return;
    if (tensor->units) unit_shares(tensor, &job->moments, spare, job->shares);
    job->spread = tensor->examples > 1 ? example_spread(tensor, spread_points) : NAN;
    if (job->moments.low < job->moments.high) {
        const size_t count = tensor->count <= BIN_ALL_UP_TO ? tensor->count : SAMPLE_SIZE;
        bin(binned, count, &job->moments, spare, &job->histograms);
    }
}

static PyObject *answer(const Job *job) {
    if (!job->is_finite) Py_RETURN_NONE;
    const Moments *m = &job->moments;
    const Histograms *h = &job->histograms;
    return Py_BuildValue("ndddddiininy#y#", (Py_ssize_t)m->zero, (double)m->low, (double)m->high,
                         m->mean, m->std, job->spread, h->exponent, h->first_cut,
                         (Py_ssize_t)h->zeros, h->first_octave, (Py_ssize_t)h->bins,
                         (const char *)h->counts,
                         (Py_ssize_t)((h->bins + h->octaves) * sizeof *h->counts),
                         job->shares ? (const char *)job->shares : "",
                         (Py_ssize_t)(3 * job->tensor.units));
}

static PyObject *run_jobs(PyObject *tasks, Job *jobs, const double *points,
                          const double *spread_points) {
    const Py_ssize_t count = PyTuple_GET_SIZE(tasks);
    size_t most_binned = 0, most_spare = 0;
    for (Py_ssize_t at = 0; at < count; at++) {
        if (!open_job(PyTuple_GET_ITEM(tasks, at), jobs + at)) return NULL;
        const size_t binned = LESSER(jobs[at].tensor.count, BIN_ALL_UP_TO);
        most_binned = GREATER(most_binned, binned);
        most_spare = GREATER(most_spare, 3 * jobs[at].tensor.units + LEAST_PERIOD);
    }
    uint32_t *spare = PyMem_Malloc(GREATER(most_spare, 2 * most_binned) * sizeof *spare);
    float *binned = PyMem_Malloc(most_binned * sizeof *binned);
    PyObject *answers = spare && binned ? PyList_New(count) : PyErr_NoMemory();
    if (answers) {
        PyThreadState *thread = PyEval_SaveThread();
        for (Py_ssize_t at = 0; at < count; at++)
            run_job(jobs + at, points, spread_points, binned, spare);
        PyEval_RestoreThread(thread);
    }
    for (Py_ssize_t at = 0; answers && at < count; at++) {
        PyObject *one = answer(jobs + at);
        if (one) PyList_SET_ITEM(answers, at, one);
        else Py_CLEAR(answers);
    }
    PyMem_Free(spare);
    PyMem_Free(binned);
    return answers;
}

static PyObject *measure(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *tasks, *answers = NULL;
    Py_buffer points, spread_points;
    if (!PyArg_ParseTuple(arguments, "O!y*y*", &PyTuple_Type, &tasks, &points, &spread_points))
        return NULL;
    const Py_ssize_t count = PyTuple_GET_SIZE(tasks);
    Job *jobs = PyMem_Calloc(count, sizeof *jobs);
    if (!jobs)
        PyErr_NoMemory();
    else if (points.len != SAMPLE_SIZE * sizeof(double) ||
             spread_points.len != SPREAD_POSITIONS * sizeof(double))
        PyErr_SetString(PyExc_ValueError, "the kernel was compiled for other sample sizes");
    else
        answers = run_jobs(tasks, jobs, points.buf, spread_points.buf);
    for (Py_ssize_t at = 0; jobs && at < count; at++) {
        PyBuffer_Release(&jobs[at].values);
        PyBuffer_Release(&jobs[at].minus);
        PyMem_Free(jobs[at].shares);
    }
    PyMem_Free(jobs);
    PyBuffer_Release(&points);
    PyBuffer_Release(&spread_points);
    return answers;
}

static PyMethodDef methods[] = {{"measure", measure, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModuleDef_Init(&module); }
