/* Arguments of fast calls, without a tuple or a dict. */
#include "ext.h"

PyObject *names[NAME_COUNT];

int arguments_init(void)
{
#define NAME_TEXT(name) #name,
    static const char *const texts[NAME_COUNT] = {"", NAME_TABLE(NAME_TEXT)};
#undef NAME_TEXT
    for (int name = 0; name < NAME_COUNT; name++) {
        names[name] = PyUnicode_InternFromString(texts[name]);
        if (!names[name])
            return -1;
    }
    return 0;
}

/* Keywords in source code are interned, so the first pass nearly always finds them. */
static int find_parameter(const Signature *signature, PyObject *keyword)
{
    const Name *parameters = signature->parameters;
    for (int i = 0; i < MAX_PARAMETERS && parameters[i]; i++)
        if (names[parameters[i]] == keyword)
            return i;
    for (int i = 0; i < MAX_PARAMETERS && parameters[i]; i++)
        if (PyUnicode_Compare(names[parameters[i]], keyword) == 0)
            return i;
    return -1;
}

static int refuse(const char *format, const Signature *signature, PyObject *name)
{
    PyErr_Format(PyExc_TypeError, format, signature->function, name);
    return -1;
}

static int refuse_positional(const Signature *signature, Py_ssize_t given)
{
    Name next = signature->parameters[signature->positional];
    PyErr_Format(PyExc_TypeError, "%s() takes at most %d positional argument%s (%zd given)%s%U%s",
                 signature->function, signature->positional, signature->positional == 1 ? "" : "s",
                 given, next ? "; name the others, as in " : "", names[next], next ? "=..." : "");
    return -1;
}

int parse_arguments(const Signature *signature, FAST_ARGUMENTS, PyObject *values[MAX_PARAMETERS])
{
    if (nargs > signature->positional)
        return refuse_positional(signature, nargs);
    for (int i = 0; i < MAX_PARAMETERS; i++)
        values[i] = i < nargs ? args[i] : NULL;
    for (Py_ssize_t k = 0; kwnames && k < PyTuple_GET_SIZE(kwnames); k++) {
        PyObject *keyword = PyTuple_GET_ITEM(kwnames, k);
        int i = find_parameter(signature, keyword);
        if (i < 0)
            return refuse("%s() got an unexpected keyword argument %R", signature, keyword);
        if (values[i])
            return refuse("%s() got multiple values for argument %R", signature, keyword);
        values[i] = args[nargs + k];
    }
    for (int i = 0; i < signature->required; i++)
        if (!values[i])
            return refuse("%s() needs the argument %R", signature, names[signature->parameters[i]]);
    return 0;
}

int parse_u64(PyObject *value, const char *name, uint64_t *number)
{
    if (!value)
        return 0;
    if (!PyLong_Check(value) && !PyIndex_Check(value)) {
        PyErr_Format(PyExc_TypeError, "%s must be an integer, not %s", name,
                     Py_TYPE(value)->tp_name);
        return -1;
    }
    PyObject *integer = PyNumber_Index(value);
    if (!integer)
        return -1;
    *number = PyLong_AsUnsignedLongLong(integer);
    Py_DECREF(integer);
    if (*number == UINT64_MAX && PyErr_Occurred()) {
        PyErr_Clear();
        PyErr_Format(PyExc_ValueError, "%s must be from 0 to 2**64 - 1, not %R", name, value);
        return -1;
    }
    return 0;
}

int parse_timeout(PyObject *value, tow_op_options *options)
{
    if (!value)
        return 0;
    options->timeout = value == Py_None ? TOW_FOREVER : PyFloat_AsDouble(value);
    if (options->timeout >= 0)
        return 0;
    PyObject *kind = PyErr_ExceptionMatches(PyExc_TypeError) ? PyExc_TypeError : PyExc_ValueError;
    PyErr_Clear();
    PyErr_Format(kind, "timeout must be 0 or more seconds, or None for no limit, not %R", value);
    return -1;
}

int parse_flag(PyObject *value, uint64_t flag, tow_op_options *options)
{
    int truth = value ? PyObject_IsTrue(value) : 0;
    if (truth > 0)
        options->flags |= flag;
    return truth < 0 ? -1 : 0;
}

int parse_match(PyObject *tag_value, PyObject *mask_value, uint64_t *tag, uint64_t *mask)
{
    bool any = !tag_value || tag_value == Py_None;
    *tag = 0;
    *mask = any ? TOW_ANY_TAG : TOW_EXACT_TAG;
    if (!any && parse_u64(tag_value, "tag", tag) < 0)
        return -1;
    if (mask_value != Py_None && parse_u64(mask_value, "mask", mask) < 0)
        return -1;
    if (any && *mask != TOW_ANY_TAG) {
        PyErr_SetString(PyExc_ValueError,
                        "a mask says which bits of the tag count: pass tag= too, or no mask");
        return -1;
    }
    return 0;
}

int parse_only_timeout(const char *function, FAST_ARGUMENTS, tow_op_options *options)
{
    const Signature signature = {function, 0, 0, {NAME_timeout}};
    PyObject *values[MAX_PARAMETERS];
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0)
        return -1;
    return parse_timeout(values[0], options);
}

int parse_close(FAST_ARGUMENTS, tow_op_options *options)
{
    static const Signature signature = {"close", 0, 0, {NAME_abort, NAME_timeout}};
    PyObject *values[MAX_PARAMETERS];
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0 ||
        parse_flag(values[0], TOW_ABORT, options) < 0)
        return -1;
    return parse_timeout(values[1], options);
}

PyObject *text_or_none(const char *text)
{
    if (!text)
        Py_RETURN_NONE;
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace");
}
