/* C++ exceptions for a C program. */
extern "C" void throw_code(int code) { throw code; }

extern "C" int thrown_by(void (*body)(void)) {
    try {
        body();
    } catch (int code) {
        return code;
    }
    return 0;
}
