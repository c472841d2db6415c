// Loads a Windows library as ctypes does, looks up the names that follow it, and prints its stamp.
#include <stdio.h>
#include <windows.h>

int main(int count, char **arguments) {
    const HMODULE library = LoadLibraryA(arguments[1]);
    if (!library) return 1;
    for (int i = 2; i < count; i++)
        if (!GetProcAddress(library, arguments[i])) return 2;
    printf("%u\n", *(const unsigned *)GetProcAddress(library, "e3_stamp"));
    return 0;
}
